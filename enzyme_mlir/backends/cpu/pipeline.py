"""From stock ops and lane accesses to the LLVM dialect."""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.analysis.attributes import Stage, refuse_attributes_in
from enzyme_mlir.autodiff.lower.stack_buffers import lower_stacks
from enzyme_mlir.backends.cpu.llvm.fences import fence_long_chains
from enzyme_mlir.backends.cpu.llvm.halves import lower_halves
from enzyme_mlir.backends.cpu.llvm.linking import limit_inlining, merge_tasks
from enzyme_mlir.backends.cpu.llvm.wide_vectors import cut_wide_vectors
from enzyme_mlir.codegen import llvm_accesses, placement, rewrites, symbols
from enzyme_mlir.codegen.base_cases import inline_base_cases
from enzyme_mlir.codegen.legalize import normalize
from enzyme_mlir.codegen.loops.linalg_loops import plan_loops
from enzyme_mlir.codegen.loops.short import pack_short_loops
from enzyme_mlir.codegen.loops.strips import run_in_strips
from enzyme_mlir.codegen.maths.complex import lower_complex
from enzyme_mlir.codegen.maths.math_ops import lower_math
from enzyme_mlir.codegen.outer.hoist import hoist_buffers
from enzyme_mlir.codegen.outer.spread import spread_outer_loops
from enzyme_mlir.codegen.parallel.batch_loops import spread_elements
from enzyme_mlir.codegen.parallel.tasks import TASK, make_tasks
from enzyme_mlir.codegen.registers.convert import keep_in_registers
from enzyme_mlir.codegen.registers.unroll import unroll_wide_loops
from enzyme_mlir.codegen.stacks.segments import SegmentedStack
from enzyme_mlir.codegen.stacks.stack_records import merge_stacks
from enzyme_mlir.codegen.tensors import bufferize
from enzyme_mlir.errors import error_at
from enzyme_mlir.frontends.llvm.c_interface import refuse_c_interface
from enzyme_mlir.ir import floats, rewrite, types, walk


def lower_to_llvm(module: ir.Operation) -> None:
    """Lower `module`, whose requests are expanded, to LLVM ops that need only the C library."""
    with module.context, module.location:
        lower_to_loops(module)
        convert_to_llvm(module)
        for function in walk.ops(walk.body(module)):
            rewrite.discard(function, TASK)


def lower_to_loops(module: ir.Operation) -> None:
    """Leave loops, buffers, vectors and scalars, with every run-time check a `cf.assert`."""
    refuse_c_interface(module)
    refuse_attributes_in(module, Stage.CPU)
    symbols.avoid_library_names(module)
    spread_elements(module)
    merge_stacks(module)
    lower_stacks(module, SegmentedStack)
    normalize(module)
    spread_outer_loops(module)
    hoist_buffers(module)
    make_tasks(module, "scf.for")
    keep_in_registers(module)
    if bufferize.has_tensors(module):
        bufferize.bufferize(module, for_cpu=True)
    rewrites.run(module, "scf-forall-to-for", "canonicalize", "convert-vector-to-scf{full-unroll}")
    unroll_wide_loops(module)
    plan_loops(module)
    placement.place_buffers(module)
    inline_base_cases(module)
    rewrites.run(module, "convert-linalg-to-loops")
    lower_complex(module)
    pack_short_loops(module)
    run_in_strips(module)
    lower_math(module)


def convert_to_llvm(module: ir.Operation, hosted: bool = False) -> None:
    """Finish what `lower_to_loops` began. `hosted` code takes its memory from our runtime."""
    halves = floats.halves_in(module)
    llvm_accesses.mend_accesses(module)
    distinct, has_vectors = {}, bool(walk.named(module, "vector.load", "vector.broadcast"))
    for function in walk.named(module, "func.func"):
        if walk.has_body(function):
            distinct[walk.symbol_name(function)] = _distinct_pointers(function)
    rewrites.run(
        module,
        *rewrites.TO_BRANCHES,
        f"finalize-memref-to-llvm{{use-aligned-alloc use-generic-functions={int(hosted)}}}",
        "convert-to-llvm",
        "reconcile-unrealized-casts",
        "symbol-dce",
    )
    _refuse_leftovers(module)
    lower_halves(module, halves)
    for function in walk.ops(walk.body(module)):
        if function.name == "llvm.func" and walk.has_body(function):
            _annotate(function, distinct.get(walk.symbol_name(function), []), has_vectors)
            cut_wide_vectors(function)
            fence_long_chains(function)
    merge_tasks(module)
    limit_inlining(module)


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


def _annotate(function: ir.Operation, distinct: list[int], has_vectors: bool) -> None:
    """Tell LLVM what the conversion leaves out: linkage, alias facts and the vector width."""
    attributes = function.attributes
    if not symbols.is_public(function):
        attributes["linkage"] = ir.Attribute.parse("#llvm.linkage<internal>")
    symbols.mark(function, ("prefer-vector-width", "512"))
    if has_vectors:
        # Without a frame pointer LLVM does not align its spills, and each may span two cache lines.
        attributes["frame_pointer"] = ir.Attribute.parse("#llvm.framePointerKind<all>")
    if distinct:
        marks: list[ir.Attribute] = [ir.DictAttr.get({})] * len(walk.body(function).arguments)
        marks = list(ir.ArrayAttr(attributes["arg_attrs"])) if "arg_attrs" in attributes else marks
        for position in distinct:
            marks[position] = ir.DictAttr.get({"llvm.noalias": ir.UnitAttr.get()})
        attributes["arg_attrs"] = ir.ArrayAttr.get(marks)


def _refuse_leftovers(module: ir.Operation) -> None:
    left = [op for op in walk.nested(module)[1:] if not op.name.startswith("llvm.")]
    # A cast is only the trace of an op that stayed behind.
    for op in sorted(left, key=lambda op: op.name.startswith("builtin.")):
        raise error_at(op, f"the CPU back end cannot compile '{op.name}' on these types")
