"""The ops of `tensor` that move elements about. All are linear, so a tangent is the op again."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product

from mlir import ir

from enzyme_mlir.autodiff.algebra import zero_like
from enzyme_mlir.autodiff.batch.batch_mode import Batch
from enzyme_mlir.autodiff.forward import Forward
from enzyme_mlir.autodiff.reverse.reverse_mode import Reverse
from enzyme_mlir.autodiff.rules.views import groups_of, regroup
from enzyme_mlir.ir import buffers, build, linalg, types
from enzyme_mlir.ir.buffers import Slice
from enzyme_mlir.ir.linalg import iv

_REGROUPINGS = ("tensor.collapse_shape", "tensor.expand_shape")
_LINEAR = "cast concat extract extract_slice from_elements insert insert_slice splat".split()

Forward.rules(*_REGROUPINGS, *(f"tensor.{name}" for name in _LINEAR))(Forward.linear)


@Reverse.rules("tensor.cast")
def _cast_reverse(r: Reverse, op: ir.Operation) -> None:
    source = op.operands[0]
    r.add(source, buffers.cast(r.take_dense(op.result), source.type))


@Reverse.rules(*_REGROUPINGS)
def _regroup_reverse(r: Reverse, op: ir.Operation) -> None:
    source = op.operands[0]
    r.add(source, regroup(r.take_dense(op.result), groups_of(op), build.dims(source)))


@Reverse.rules("tensor.splat")
def _splat_reverse(r: Reverse, op: ir.Operation) -> None:
    r.add(op.operands[0], r.algebra.sum_elements(r.take_dense(op.result)))


def _places(type_: ir.Type) -> list[tuple[int, ...]]:
    """Return the indices of the elements of a static tensor, in row-major order."""
    return list(product(*map(range, types.shape(type_))))


@Reverse.rules("tensor.from_elements")
def _from_elements_reverse(r: Reverse, op: ir.Operation) -> None:
    seed = r.take_dense(op.result)
    for element, place in zip(op.operands, _places(seed.type), strict=True):
        if r.is_active(element):
            r.add(element, buffers.load(seed, place))


@Reverse.rules("tensor.concat")
def _concat_reverse(r: Reverse, op: ir.Operation) -> None:
    seed, axis = r.take_dense(op.result), ir.IntegerAttr(op.attributes["dim"]).value
    start: build.Extent = 0
    for piece in op.operands:
        part = Slice.whole(build.dims(piece))
        part.offsets[axis] = start
        if r.is_active(piece):
            r.add(piece, part.apply("tensor.extract_slice", [seed], piece.type))
        start = build.arith("addi", start, part.sizes[axis])


@Reverse.rules("tensor.extract")
def _extract_reverse(r: Reverse, op: ir.Operation) -> None:
    """Update one element of the adjoint so far, which bufferization can do in place."""
    source, *indices = op.operands
    seed, total = r.take_dense(op.result), r.take_dense(source)
    r.add(
        source, *buffers.store(r.algebra.plus(buffers.load(total, indices), seed), total, indices)
    )


@Reverse.rules("tensor.extract_slice")
def _extract_slice_reverse(r: Reverse, op: ir.Operation) -> None:
    source, part = op.operands[0], Slice.of(op)
    seed, total = r.take_dense(op.result), r.take(source)
    if total is None:
        total = zero_like(source)
    else:
        seed = r.algebra.plus(part.apply(op.name, [total], seed.type), seed)
    r.add(source, part.apply("tensor.insert_slice", [seed, total], source.type))


@Reverse.rules("tensor.insert")
def _insert_reverse(r: Reverse, op: ir.Operation) -> None:
    element, target, *indices = op.operands
    seed = r.take_dense(op.result)
    r.add(element, buffers.load(seed, indices))
    if r.is_active(target):
        r.add(target, *buffers.store(zero_like(element), seed, indices))


@Reverse.rules("tensor.insert_slice")
def _insert_slice_reverse(r: Reverse, op: ir.Operation) -> None:
    piece, target, *_ = op.operands
    seed, part = r.take_dense(op.result), Slice.of(op)
    share = part.apply("tensor.extract_slice", [seed], piece.type)
    r.add(piece, share)
    if r.is_active(target):
        r.add(target, part.apply(op.name, [zero_like(share), seed], target.type))


def _element_of_lanes(b: Batch, indices: Sequence[build.Extent]) -> Slice:
    return Slice(list(indices), [1] * len(indices), [1] * len(indices)).under(0, b.size)


def _one_lane(b: Batch, values: Sequence[ir.Value], lane: ir.Value) -> list[ir.Value]:
    return [buffers.load(value, [lane]) if b.has_lanes(value) else value for value in values]


@Batch.rules("tensor.extract")
def _batch_extract(b: Batch, op: ir.Operation) -> None:
    source, *indices = op.operands
    varying = [index for index in dict.fromkeys(indices) if b.has_lanes(index)]
    if not varying:
        type_ = b.batched_type(op.result.type)
        b.replace(
            op, [_element_of_lanes(b, indices).apply("tensor.extract_slice", [source], type_)]
        )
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

    def scatter(lane: ir.Value, carries: list[ir.Value]) -> list[ir.Value]:
        own, *place = _one_lane(b, [element, *indices], lane)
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


@Batch.rules("tensor.from_elements")
def _batch_from_elements(b: Batch, op: ir.Operation) -> None:
    type_ = b.batched_type(op.result.type)
    whole = build.empty(types.shape(type_), types.element(type_))
    for element, place in zip(op.operands, _places(op.result.type), strict=True):
        whole = _element_of_lanes(b, place).apply(
            "tensor.insert_slice", [b.widen(element), whole], type_
        )
    b.replace(op, [whole])


@Batch.rules("tensor.concat")
def _batch_concat(b: Batch, op: ir.Operation) -> None:
    b.widen_operands(op, range(len(op.operands)))
    op.attributes["dim"] = build.i64(ir.IntegerAttr(op.attributes["dim"]).value + 1)
    b.retype(op.results)


@Batch.rules("tensor.bitcast")
def _batch_bitcast(b: Batch, op: ir.Operation) -> None:
    b.retype(op.results)
