"""Giving buffers to the tensors that did not fit in registers.

MLIR's deallocation owns the buffers that bufferization makes. The program's own buffers are kept
from it: it would free them twice, and would copy those that a function returns.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from mlir import ir

from enzyme_mlir.codegen import generics, simd
from enzyme_mlir.codegen.tensors import common_terms, copies, factoring, fusion, in_place
from enzyme_mlir.dialect.mlir_passes import run_passes
from enzyme_mlir.ir import buffers, build, linalg, rewrite, types, walk
from enzyme_mlir.ir.generic import Generic

_MANUAL = "bufferization.manual_deallocation"
_OWN_CAST = "enzyme.own_cast"
"""Tells the program's casts from those that bufferization makes."""
_BUFFERIZE = (
    "one-shot-bufferize{bufferize-function-boundaries allow-return-allocs-from-loops"
    " function-boundary-type-conversion=identity-layout-map}"
)


def has_tensors(module: ir.Operation) -> bool:
    for op in walk.nested(module):
        if op.name == "func.func":
            signature = walk.function_type(op)
            found = [*signature.inputs, *signature.results]
        else:
            found = op.results.types
        if any(isinstance(t, (ir.RankedTensorType, ir.UnrankedTensorType)) for t in found):
            return True
    return False


def bufferize(module: ir.Operation, for_cpu: bool = False) -> None:
    """Fuse and bufferize the tensors in `module`, and free their buffers.

    `for_cpu` allows generics with several results, which spare passes and costly terms.
    """
    run_passes(module, "canonicalize")
    rewrite.apply(module, {"arith.select": _choose_whole})
    run_passes(module, "convert-elementwise-to-linalg")
    rewrite.apply(module, _BEFORE_FUSION)
    rewrite.apply(module, {generics.NAME: _take_init_as_input})
    run_passes(module, "linalg-fuse-elementwise-ops", "canonicalize", "cse")
    if for_cpu:
        fusion.fuse_runs(module)
        common_terms.share_reductions(module)
        common_terms.share_terms(module)
        run_passes(module, "canonicalize")
        rewrite.apply(module, {generics.NAME: factoring.factor_sums})
        in_place.overwrite_dead_inputs(module)
    for op in walk.named(module, "memref.alloc", "memref.dealloc"):
        if copies.MOVED not in op.attributes:
            op.attributes[_MANUAL] = ir.UnitAttr.get()
    copies.lower_accesses(module)
    _retype_results(module, _hidden)
    for op in walk.named(module, "memref.cast"):
        op.attributes[_OWN_CAST] = ir.UnitAttr.get()
    run_passes(module, _BUFFERIZE)
    rewrite.apply(module, {"memref.cast": _compact})
    run_passes(module, "drop-equivalent-buffer-results", "scf-forall-to-for")
    for function in filter(_may_own_buffers, walk.named(module, "func.func")):
        run_passes(function, "ownership-based-buffer-deallocation")
    _retype_results(module, _revealed)
    run_passes(
        module,
        "canonicalize",
        "buffer-deallocation-simplification",
        "bufferization-lower-deallocations",
        "convert-bufferization-to-memref",
        "linalg-generalize-named-ops",
        "cse",
        "canonicalize",
    )


def _may_own_buffers(function: ir.Operation) -> bool:
    """Others are kept from MLIR's deallocation, which refuses ops such as `llvm.intr.stacksave`."""
    makers = walk.named(function, "bufferization.clone", "func.call", "memref.alloc")
    made = [x for op in makers if _MANUAL not in op.attributes for x in op.results.types]
    return any(map(_is_buffer, [*made, *walk.function_type(function).results]))


def _compact(cast: ir.Operation) -> list[ir.Value] | None:
    """Copy a slice that is passed or returned: MLIR takes rows of dynamic length to be adjacent."""
    source, type_ = cast.operands[0], cast.result.type
    if _OWN_CAST in cast.attributes:
        rewrite.discard(cast, _OWN_CAST)
        return None
    if not types.is_memref(source.type) or types.DYNAMIC not in types.shape(type_)[1:]:
        return None
    if types.has_identity_layout(source.type) or not types.has_identity_layout(type_):
        return None
    copy = buffers.allocate_like(source)
    build.op("memref.copy", [source, copy])
    return [buffers.cast(copy, type_)]


def _choose_whole(op: ir.Operation) -> list[ir.Value] | None:
    """Keep a choice between tensors from becoming a loop, since their shapes may differ."""
    condition, first, second = op.operands
    if types.is_tensor(condition.type) or not types.is_dynamic(first.type):
        return None
    return [build.if_else(condition, lambda: [first], lambda: [second]).result]


def _filled(type_: ir.Type, element: ir.Value, sizes: list[ir.Value]) -> list[ir.Value]:
    empty = build.empty(build.join_extents(types.shape(type_), sizes), element.type)
    return [generics.elementwise([], empty, lambda _: element).result]


def _fill_splat(op: ir.Operation) -> list[ir.Value]:
    """Compute a splat in a loop, which can fuse."""
    element, *sizes = op.operands
    return _filled(op.result.type, element, sizes)


def _fill_constant(op: ir.Operation) -> list[ir.Value] | None:
    """Keep a large splat constant out of the program's data."""
    type_ = op.result.type
    if (
        not simd.is_scalar(types.element(type_))
        or math.prod(types.shape(type_)) <= simd.MAX_ELEMENTS
    ):
        return None
    dense = op.attributes["value"]
    if not isinstance(dense, ir.DenseElementsAttr) or not dense.is_splat:
        return None
    attributes = {"value": dense.get_splat_value()}
    return _filled(type_, build.value("arith.constant", [], types.element(type_), attributes), [])


def _merge_inputs(op: ir.Operation) -> list[ir.Value] | None:
    """Take a repeated input, as in `x * x`, only once: a producer fuses only into a single use."""
    (inputs, outputs), indexing = walk.segments(op), generics.maps(op)
    given = list(zip(inputs, indexing, strict=False))
    distinct = list(dict.fromkeys(given))
    if len(distinct) == len(given):
        return None

    def body(elements: list[ir.Value]) -> list[ir.Value]:
        repeated = [elements[distinct.index(each)] for each in given]
        return rewrite.move_block(walk.body(op), [*repeated, *elements[len(distinct) :]])

    kept, maps = zip(*distinct, strict=True)
    reductions = [not flag for flag in generics.is_parallel(op)]
    merged = linalg.generic(kept, outputs, [*maps, *indexing[len(inputs) :]], reductions, body)
    return list(merged.results)


def _is_map(op: Generic) -> bool:
    return len(op.op.results) == 1 and op.outputs[0].map.is_permutation and not any(op.reductions)


def _take_init_as_input(op: ir.Operation) -> list[ir.Value] | None:
    """Let an update of what an elementwise op has just made fuse with that op."""
    update = Generic(op)
    if not _is_map(update) or not walk.is_used(update.previous[0]):
        return None
    (init,) = update.outputs
    source = walk.definer(init.value)
    if source is None or source.name != generics.NAME or source.block != op.block:
        return None
    producer = Generic(source)
    if (
        not _is_map(producer)
        or walk.is_used(producer.previous[0])
        or walk.users(init.value) != [op]
    ):
        return None
    maps = [x.map for x in (*update.operands, init)]
    body = lambda elements: rewrite.move_block(update.body, elements[:-1])  # noqa: E731
    made = linalg.generic(list(op.operands), [source.operands[-1]], maps, update.reductions, body)
    return list(made.results)


_BEFORE_FUSION: dict[str, rewrite.Rewrite] = {
    "arith.constant": _fill_constant,
    "linalg.generic": _merge_inputs,
    "tensor.splat": _fill_splat,
}


def _is_buffer(type_: ir.Type) -> bool:
    return isinstance(type_, (ir.MemRefType, ir.UnrankedMemRefType))


def _hidden(type_: ir.Type) -> ir.Type:
    return ir.TupleType.get_tuple([type_]) if _is_buffer(type_) else type_


def _revealed(type_: ir.Type) -> ir.Type:
    return type_.get_type(0) if isinstance(type_, ir.TupleType) else type_


def _retype_results(module: ir.Operation, retype: Callable[[ir.Type], ir.Type]) -> None:
    """Change the types that functions return, with a cast on either side of each return."""
    cast = "builtin.unrealized_conversion_cast"
    for op in walk.named(module, "func.func", "func.return", "func.call"):
        if op.name == "func.func":
            old = walk.function_type(op)
            new = ir.FunctionType.get(old.inputs, [*map(retype, old.results)])
            op.attributes["function_type"] = ir.TypeAttr.get(new)
        elif op.name == "func.return":
            for position, operand in enumerate(op.operands):
                if (type_ := retype(operand.type)) != operand.type:
                    with build.before(op):
                        op.operands[position] = build.value(cast, [operand], type_)
        else:
            for result in op.results:
                if (type_ := retype(result.type)) != result.type:
                    with build.after(op):
                        restored = build.op(cast, [result], [result.type])
                    result.replace_all_uses_except(restored.result, restored)
                    result.set_type(type_)


def bufferize_for_cpu(module: ir.Operation) -> None:
    if has_tensors(module):
        bufferize(module, for_cpu=True)
