"""From stock ops to the LLVM dialect."""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.analysis.aliasing import NOALIAS
from enzyme_mlir.analysis.calls import Symbols, post_order
from enzyme_mlir.analysis.indices import Sum
from enzyme_mlir.backends.cpu.entry import entries_of
from enzyme_mlir.backends.cpu.library import lower_assertions
from enzyme_mlir.backends.cpu.llvm.call_graph import defined_functions
from enzyme_mlir.backends.cpu.llvm.halves import lower_halves
from enzyme_mlir.backends.cpu.llvm.words import make_internal
from enzyme_mlir.backends.cpu.llvm_remarks import remark_on_llvm
from enzyme_mlir.backends.cpu.parallel_accesses import (
    annotate_parallel_accesses,
    streaming_functions,
)
from enzyme_mlir.codegen.parallel.tasks import TASK
from enzyme_mlir.codegen.target import TARGET, Target
from enzyme_mlir.codegen.to_branches import refuse_leftovers, to_branches
from enzyme_mlir.ir import remarks, rewrite, symbols, types, walk
from enzyme_mlir.ir.buffers import Slice
from enzyme_mlir.runtime.native import ALLOCATE


def convert_to_llvm(
    module: ir.Operation, target: Target, hosted: bool, negative_strides: bool
) -> None:
    """Convert everything. `hosted` code takes its memory from our runtime, and fails through it.

    func.func @f(%a: memref<4xf64> {llvm.noalias})
      =>   llvm.func @f(%base: !llvm.ptr, %data: !llvm.ptr {llvm.noalias}, %offset: i64, …)
    """
    views = walk.named(module, "memref.reinterpret_cast", "memref.subview")
    negative_strides |= any(map(_may_step_backwards, views))
    if hosted:
        lower_assertions(module)
    has_vectors = bool(walk.named(module, "vector.load", "vector.broadcast"))
    ops = walk.ops(walk.body(module))
    functions = (x for x in ops if x.name == "func.func" and walk.has_body(x))
    distinct = {walk.symbol_name(x): _distinct_pointers(x) for x in functions}
    bodies = _bodies_of_entries(module)
    streaming, half_line = streaming_functions(module), 4 * target.cache_line_bytes
    to_branches(
        module,
        f"finalize-memref-to-llvm{{use-aligned-alloc use-generic-functions={int(hosted)}}}",
        "convert-to-llvm",
        "reconcile-unrealized-casts",
        "symbol-dce",
    )
    refuse_leftovers(module, ("llvm.",), "the CPU back end cannot compile '{}' on these types")
    for function in defined_functions(module):
        _annotate(function, distinct.get(walk.symbol_name(function), []))
        if walk.symbol_name(function) in bodies:
            # LLVM would optimize its loops again after each inlining, and learn nothing new.
            function.attributes["no_inline"] = ir.UnitAttr.get()
        most = half_line if walk.symbol_name(function) in streaming else target.vector_bits
        symbols.mark(function, ("prefer-vector-width", str(min(most, target.vector_bits))))
        if has_vectors:
            # Without this LLVM does not align its spills, and each may span two cache lines.
            function.attributes["frame_pointer"] = ir.Attribute.parse("#llvm.framePointerKind<all>")
    if hosted and ALLOCATE in (table := ir.SymbolTable(module)):
        attributes = table[ALLOCATE].attributes
        attributes["res_attrs"] = ir.Attribute.parse("[{llvm.noalias}]")
        attributes["no_unwind"] = attributes["will_return"] = ir.UnitAttr.get()
    if negative_strides:
        # MLIR promises for every access that no term of its address is negative. The promise is a
        # property, which Python cannot see and a rebuilt op lacks.
        for op in walk.named(module, "llvm.getelementptr", "llvm.mul", "llvm.add"):
            rewrite.rebuild(op, list(op.operands))
    lower_halves(module)
    annotate_parallel_accesses(module)


def _bodies_of_entries(module: ir.Operation) -> set[str]:
    """Return the functions with loops to which entries forward, unless they speak of inlining."""
    table = Symbols(module)
    called = (x for entry in entries_of(module).values() for x in table.definitions(entry))
    bodies = (post_order([x], lambda y: _forwarded_to(y, table))[0] for x in called)
    return {
        walk.symbol_name(x)
        for x in bodies
        if walk.named(x, "scf.for") and "inline" not in str(walk.attributes(x))
    }


def _forwarded_to(function: ir.Operation, table: Symbols) -> list[ir.Operation]:
    """Return the callee of a function that only passes on its arguments, and their marks."""
    first, *rest = walk.ops(body := walk.body(function))
    callee = table.definition(first) if len(rest) == 1 else None
    if callee is None or list(first.operands) != list(body.arguments):
        return []
    return [callee] * (_distinct_pointers(callee) == _distinct_pointers(function))


def _may_step_backwards(view: ir.Operation) -> bool:
    """A subview may take any step. The strides of a cast count if they are written with a minus."""
    strides = Slice.of(view).strides
    sums = [Sum(frozenset(), x) if isinstance(x, int) else Sum.of(x) for x in strides]
    if view.name == "memref.subview" and any(x.terms for x in sums):
        return True
    return any(x.constant < 0 or any(factor < 0 for _, factor in x.terms) for x in sums)


def _distinct_pointers(function: ir.Operation) -> list[int]:
    """Return which LLVM arguments will be the data pointers of `llvm.noalias` memrefs."""
    pointers, position = [], 0
    inputs = walk.function_type(function).inputs
    for type_, marks in zip(inputs, symbols.argument_marks(function), strict=True):
        if types.is_memref(type_):
            if NOALIAS in marks:
                pointers.append(position + 1)
            position += 3 + 2 * len(types.shape(type_))
        else:
            position += 2 if types.is_unranked(type_) else 1
    return pointers


def _annotate(function: ir.Operation, distinct: list[int]) -> None:
    """Tell LLVM what the conversion leaves out: linkage and alias facts."""
    if not symbols.is_public(function):
        make_internal(function)
    if distinct:
        marks = symbols.argument_marks(function)
        for position in distinct:
            marks[position][NOALIAS] = ir.UnitAttr.get()
        symbols.set_argument_marks(function, marks)


def finish_llvm(module: ir.Operation) -> None:
    """Remove what only our stages read, so that other tools take the module."""
    remark_on_llvm(module)
    rewrite.discard(module, TARGET, remarks.SOURCE_LOOPS)
    for function in walk.ops(walk.body(module)):
        rewrite.discard(function, TASK)
