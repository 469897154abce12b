"""From stock ops to the LLVM dialect."""

from __future__ import annotations

import platform

from mlir import ir

from enzyme_mlir.backends.cpu.llvm.call_graph import defined_functions
from enzyme_mlir.codegen.parallel.tasks import TASK
from enzyme_mlir.codegen.target import TARGET, Target
from enzyme_mlir.codegen.to_branches import refuse_leftovers, to_branches
from enzyme_mlir.errors import error_at
from enzyme_mlir.frontends.llvm.c_interface import refuse_c_interface
from enzyme_mlir.ir import build, rewrite, symbols, types, vectors, walk
from enzyme_mlir.runtime.library import ALLOCATE


def refuse_for_cpu(module: ir.Operation, hosted: bool) -> None:
    """Refuse what lowering would drop, and in `hosted` code what LLVM would abort on."""
    if hosted and platform.machine() == "x86_64":
        for op in filter(vectors.is_scalable, walk.prefixed(module, "vector.")):
            raise error_at(op, "this CPU has no scalable vectors")
    refuse_c_interface(module)


def convert_to_llvm(module: ir.Operation, target: Target, hosted: bool) -> None:
    """Convert everything. `hosted` code takes its memory from our runtime.

    func.func @f(%a: memref<4xf64> {llvm.noalias})
      =>   llvm.func @f(%base: !llvm.ptr, %data: !llvm.ptr {llvm.noalias}, %offset: i64, …)
    """
    has_vectors = bool(walk.named(module, "vector.load", "vector.broadcast"))
    functions = (x for x in walk.ops(walk.body(module)) if x.name == "func.func")
    distinct = {walk.symbol_name(x): _distinct_pointers(x) for x in functions}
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
        symbols.mark(function, ("prefer-vector-width", str(target.vector_bits)))
        if has_vectors:
            # Without this LLVM does not align its spills, and each may span two cache lines.
            function.attributes["frame_pointer"] = ir.Attribute.parse("#llvm.framePointerKind<all>")
    if hosted and ALLOCATE in (table := ir.SymbolTable(module)):
        attributes = table[ALLOCATE].attributes
        attributes["res_attrs"] = ir.Attribute.parse("[{llvm.noalias}]")
        attributes["no_unwind"] = attributes["will_return"] = ir.UnitAttr.get()


def _distinct_pointers(function: ir.Operation) -> list[int]:
    """Return which LLVM arguments will be the data pointers of `llvm.noalias` memrefs."""
    marks = function.attributes.get("arg_attrs")
    pointers, position = [], 0
    for argument, type_ in enumerate(walk.function_type(function).inputs):
        if types.is_memref(type_):
            if marks is not None and "llvm.noalias" in ir.DictAttr(ir.ArrayAttr(marks)[argument]):
                pointers.append(position + 1)
            position += 3 + 2 * len(types.shape(type_))
        else:
            position += 2 if types.is_unranked(type_) else 1
    return pointers


def _annotate(function: ir.Operation, distinct: list[int]) -> None:
    """Tell LLVM what the conversion leaves out: linkage and alias facts."""
    attributes = function.attributes
    if not symbols.is_public(function):
        attributes["linkage"] = ir.Attribute.parse("#llvm.linkage<internal>")
    if distinct:
        marks: list[ir.Attribute] = [ir.DictAttr.get({})] * len(walk.body(function).arguments)
        marks = list(ir.ArrayAttr(attributes["arg_attrs"])) if "arg_attrs" in attributes else marks
        for position in distinct:
            marks[position] = ir.DictAttr.get({"llvm.noalias": ir.UnitAttr.get()})
        attributes["arg_attrs"] = ir.ArrayAttr.get(marks)


def allow_negative_strides(module: ir.Operation) -> None:
    """Take back the promise that MLIR makes for every access: that no index term is negative.

    llvm.getelementptr inbounds|nuw %p[%i]   =>   llvm.getelementptr %p[%i]
    """
    for op in walk.named(module, "llvm.getelementptr", "llvm.mul", "llvm.add"):
        with build.before(op):
            kept = walk.attributes(op)
            kept.pop("noWrapFlags" if op.name == "llvm.getelementptr" else "overflowFlags", None)
            rewrite.replace(op, [build.value(op.name, list(op.operands), op.result.type, kept)])


def strip_marks(module: ir.Operation) -> None:
    """Remove what only our stages read, so that other tools take the module."""
    rewrite.discard(module, TARGET)
    for function in walk.ops(walk.body(module)):
        rewrite.discard(function, TASK)
