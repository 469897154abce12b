"""From stock ops and lane accesses to the LLVM dialect."""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.analysis.attributes import Stage, refuse_attributes_in
from enzyme_mlir.backends.cpu.llvm.fences import fence_long_chains
from enzyme_mlir.backends.cpu.llvm.halves import lower_halves
from enzyme_mlir.backends.cpu.llvm.linking import limit_inlining, merge_tasks
from enzyme_mlir.backends.cpu.llvm.wide_vectors import cut_wide_vectors
from enzyme_mlir.codegen import llvm_accesses, symbols
from enzyme_mlir.codegen.parallel.tasks import TASK
from enzyme_mlir.codegen.target import TARGET
from enzyme_mlir.dialect.mlir_passes import run_passes
from enzyme_mlir.errors import error_at
from enzyme_mlir.frontends.llvm.c_interface import refuse_c_interface
from enzyme_mlir.ir import floats, rewrite, types, walk


def refuse_unsupported(module: ir.Operation) -> None:
    refuse_c_interface(module)
    refuse_attributes_in(module, Stage.CPU)
    symbols.avoid_library_names(module)


def convert_stand_alone(module: ir.Operation) -> None:
    convert_to_llvm(module)
    rewrite.discard(module, TARGET)
    for function in walk.ops(walk.body(module)):
        rewrite.discard(function, TASK)


def convert_to_llvm(module: ir.Operation, hosted: bool = False) -> None:
    """Finish what `lower_to_loops` began. `hosted` code takes its memory from our runtime."""
    halves = floats.halves_in(module)
    llvm_accesses.mend_accesses(module)
    distinct, has_vectors = {}, bool(walk.named(module, "vector.load", "vector.broadcast"))
    for function in walk.named(module, "func.func"):
        if walk.has_body(function):
            distinct[walk.symbol_name(function)] = _distinct_pointers(function)
    run_passes(
        module,
        *llvm_accesses.TO_BRANCHES,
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
