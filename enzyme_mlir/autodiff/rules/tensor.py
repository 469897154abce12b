"""The ops that move the elements of tensors about. `linear` has the adjoints of accesses."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

import numpy as np
from mlir import ir

from enzyme_mlir.autodiff.algebra import Algebra
from enzyme_mlir.autodiff.batch.batch_mode import Batch
from enzyme_mlir.autodiff.rules.linear import linear
from enzyme_mlir.autodiff.rules.views import regroup
from enzyme_mlir.ir import buffers, build, linalg, types, walk
from enzyme_mlir.ir.buffers import Slice
from enzyme_mlir.ir.linalg import iv


@linear("tensor.cast")
def _cast_adjoint(op: ir.Operation, seed: ir.Value, _: int) -> ir.Value:
    return buffers.cast(seed, op.operands[0].type)


@linear("tensor.collapse_shape", "tensor.expand_shape")
def _regroup_adjoint(op: ir.Operation, seed: ir.Value, _: int) -> ir.Value:
    return regroup(seed, buffers.groups_of(op), build.dims(op.operands[0]))


@linear("tensor.splat", "enzyme.broadcast")
def _broadcast_adjoint(op: ir.Operation, seed: ir.Value, _: int) -> ir.Value:
    if types.is_tensor(op.operands[0].type):
        return Algebra().sum_over(seed, range(len(walk.integers(op, "shape"))))
    return Algebra().sum_elements(seed)


@linear("tensor.from_elements")
def _from_elements_adjoint(op: ir.Operation, seed: ir.Value, position: int) -> ir.Value:
    return buffers.load(seed, list(map(int, np.unravel_index(position, types.shape(seed.type)))))


@linear("tensor.concat")
def _concat_adjoint(op: ir.Operation, seed: ir.Value, position: int) -> ir.Value:
    *earlier, piece = list(op.operands)[: position + 1]
    axis, part = ir.IntegerAttr(op.attributes["dim"]).value, Slice.whole(build.dims(piece))
    part.offsets[axis] = reduce(build.add, [0, *(build.dim(x, axis) for x in earlier)])
    return part.apply("tensor.extract_slice", [seed], piece.type)


def _element_of_lanes(b: Batch, indices: Sequence[build.Extent]) -> Slice:
    return Slice(list(indices), [1] * len(indices), [1] * len(indices)).under(0, b.size)


@Batch.rules("tensor.extract")
def _batch_extract(b: Batch, op: ir.Operation) -> None:
    source, *indices = op.operands
    varying = [index for index in dict.fromkeys(indices) if b.has_lanes(index)]
    if not varying:
        part, type_ = _element_of_lanes(b, indices), b.batched_type(op.result.type)
        b.replace(op, [part.apply("tensor.extract_slice", [source], type_)])
        return

    def gather(elements: list[ir.Value]) -> list[ir.Value]:
        own = dict(zip(varying, elements, strict=True))
        lane = [iv(0)] if b.has_lanes(source) else []
        return [buffers.load(source, [*lane, *(own.get(index, index) for index in indices)])]

    b.replace(op, linalg.map_elements(varying, [op.result.type], gather))


@Batch.rules("tensor.insert")
def _batch_insert(b: Batch, op: ir.Operation) -> None:
    element, target, *indices = op.operands
    target = b.widen(target)
    if not any(map(b.has_lanes, indices)):
        part = _element_of_lanes(b, indices)
        b.replace(op, [part.apply("tensor.insert_slice", [b.widen(element), target], target.type)])
        return

    varying = [element, *indices]

    def scatter(lane: ir.Value, carries: list[ir.Value]) -> list[ir.Value]:
        own, *place = (buffers.load(x, [lane]) if b.has_lanes(x) else x for x in varying)
        return buffers.store(own, carries[0], [lane, *place])

    b.replace(op, [build.for_loop(0, b.size, [target], scatter).result])


@Batch.rules("tensor.extract_slice", "tensor.insert_slice")
def _batch_slice(b: Batch, op: ir.Operation) -> None:
    operands, count = list(op.operands), 1 + (op.name == "tensor.insert_slice")
    if any(map(b.has_lanes, operands[count:])):
        b.lane_by_lane(op)
        return
    tensors, type_ = [b.widen(x) for x in operands[:count]], b.batched_type(op.result.type)
    b.replace(op, [Slice.of(op).under(0, b.size).apply(op.name, tensors, type_)])


@Batch.rules("tensor.splat")
def _batch_splat(b: Batch, op: ir.Operation) -> None:
    element, *sizes = op.operands
    extents = build.join_extents(types.shape(op.result.type), sizes)
    b.replace(op, [linalg.spread(element, [b.size, *extents], [0])])


@Batch.rules("enzyme.broadcast")
def _batch_broadcast(b: Batch, op: ir.Operation) -> None:
    source, added = op.operands[0], walk.integers(op, "shape")
    lanes, *rest = build.dims(source)
    axes = [0, *range(1 + len(added), 1 + len(added) + len(rest))]
    b.replace(op, [linalg.spread(source, [lanes, *added, *rest], axes)])


@Batch.rules("tensor.from_elements")
def _batch_from_elements(b: Batch, op: ir.Operation) -> None:
    type_ = b.batched_type(op.result.type)
    whole = build.empty(types.shape(type_), types.element(type_))
    for element, place in zip(op.operands, np.ndindex(*types.shape(op.result.type)), strict=True):
        part = _element_of_lanes(b, place)
        whole = part.apply("tensor.insert_slice", [b.widen(element), whole], type_)
    b.replace(op, [whole])


@Batch.rules("tensor.concat")
def _batch_concat(b: Batch, op: ir.Operation) -> None:
    b.widen_operands(op, range(len(op.operands)))
    op.attributes["dim"] = build.i64(ir.IntegerAttr(op.attributes["dim"]).value + 1)
    b.retype(op.results)
