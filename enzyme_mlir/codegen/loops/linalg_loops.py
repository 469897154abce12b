"""Ops on whole buffers, as vector moves or as loops in the order that memory favours."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from mlir import ir

from enzyme_mlir.codegen import generics, simd
from enzyme_mlir.codegen.loops import tiles, vector_reductions
from enzyme_mlir.codegen.parallel import tasks
from enzyme_mlir.codegen.simd import Elements
from enzyme_mlir.ir import build, linalg, rewrite, types, walk


def plan_loops(module: ir.Operation) -> None:
    rewrite.apply(module, {"memref.copy": _copy, **TRANSFERS})
    tasks.make_tasks(module, generics.NAME)
    rewrite.apply(module, {"linalg.generic": tiles.tile})
    for op in walk.named(module, "linalg.generic"):
        _order_loops(op)
    rewrite.apply(module, {generics.NAME: vector_reductions.vectorize})
    tasks.make_tasks(module, "scf.for")


def _copy(op: ir.Operation) -> list[ir.Value] | None:
    """Build a strided copy, for which MLIR would call a library that is not shipped."""
    source, target = op.operands
    if not types.is_memref(source.type) or not types.is_memref(target.type):
        return None
    if types.has_identity_layout(source.type) and types.has_identity_layout(target.type):
        return None
    generics.elementwise([source], target, lambda elements: elements[0])
    return []


def _transferred(
    op: ir.Operation, vector: ir.Type, operands: Sequence[ir.Value]
) -> Elements | None:
    """Return the elements that a transfer moves, if it is unmasked, in bounds and small."""
    buffer, *indices = operands
    extents = ir.VectorType(vector).shape[::-1]
    map_ = ir.AffineMapAttr(op.attributes["permutation_map"]).value
    axes = [axis for x in map_.results if (axis := generics.loop_of(x)) is not None][::-1]
    if (
        walk.segments(op)[-1]
        or len(axes) != len(extents)
        or not extents
        or not all(ir.BoolAttr(x).value for x in ir.ArrayAttr(op.attributes["in_bounds"]))
        or simd.register_type(extents, types.element(buffer.type)) is None
    ):
        return None
    corner = Elements.of(buffer).part(indices, ())
    return Elements(corner.memory, corner.offset, extents, [corner.strides[axis] for axis in axes])


def _transfer_read(op: ir.Operation) -> list[ir.Value] | None:
    (buffer,), indices, *_ = walk.segments(op)
    block = _transferred(op, op.result.type, [buffer, *indices])
    if block is None:
        return None
    return [build.value("vector.shape_cast", [block.load()], op.result.type)]


def _transfer_write(op: ir.Operation) -> list[ir.Value] | None:
    (vector,), (buffer,), indices, _ = walk.segments(op)
    block = _transferred(op, vector.type, [buffer, *indices])
    if block is None:
        return None
    flat = simd.flat_vector(simd.length_of(vector), types.element_or_self(vector.type))
    block.store(build.value("vector.shape_cast", [vector], flat))
    return []


TRANSFERS: dict[str, rewrite.Rewrite] = {
    "vector.transfer_read": _transfer_read,
    "vector.transfer_write": _transfer_write,
}


def _order_loops(op: ir.Operation) -> None:
    """Move innermost the loop that walks the most operands by unit steps.

    Reduction loops keep their order among themselves, so no sum rounds differently.
    """
    indexing, is_parallel = generics.maps(op), generics.is_parallel(op)
    rank = len(is_parallel)
    if rank < 2:
        return
    scores = [0.5 * flag for flag in is_parallel]
    for operand, map_ in zip(op.operands, indexing, strict=True):
        if types.is_memref(operand.type):
            strides, extents = types.layout(operand.type).strides, types.shape(operand.type)
            for expression, stride, extent in zip(map_.results, strides, extents, strict=True):
                if (loop := generics.loop_of(expression)) is not None:
                    scores[loop] += -8 if extent == 1 else 1 if stride == 1 else -1
    reduced = [loop for loop in range(rank) if not is_parallel[loop]]
    movable = [loop for loop in range(rank) if loop not in reduced[:-1]]
    innermost = max(movable, key=lambda loop: (scores[loop], loop))
    if innermost != rank - 1:
        _interchange(op, [*(loop for loop in range(rank) if loop != innermost), innermost])


def _interchange(op: ir.Operation, order: Sequence[int]) -> None:
    """Make the loop `order[k]` of a generic its loop `k`."""
    rank, renumbered = len(order), np.argsort(order).tolist()
    substitution = linalg.projection(rank, renumbered)
    op.attributes["indexing_maps"] = generics.map_array(
        [
            ir.AffineMap.get(rank, 0, [x.compose(substitution) for x in map_.results])
            for map_ in generics.maps(op)
        ]
    )
    kinds = list(ir.ArrayAttr(op.attributes["iterator_types"]))
    op.attributes["iterator_types"] = ir.ArrayAttr.get([kinds[loop] for loop in order])
    for index in walk.named(op, "linalg.index"):
        if index.parent == op:
            loop = ir.IntegerAttr(index.attributes["dim"]).value
            index.attributes["dim"] = build.i64(renumbered[loop])
