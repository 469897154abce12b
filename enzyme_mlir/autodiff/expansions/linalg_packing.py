"""`linalg.pack` and `linalg.unpack`, as generics that look each element up."""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.autodiff import registry
from enzyme_mlir.autodiff.expansions.tensor_expansions import tabulate
from enzyme_mlir.ir import buffers, build, types, walk


def _outer_order(op: ir.Operation, rank: int) -> list[int]:
    order = walk.integers(op, "outer_dims_perm") if "outer_dims_perm" in op.attributes else []
    return order or list(range(rank))


def _delivered(tensor: ir.Value, target: ir.Value) -> list[ir.Value]:
    if types.is_tensor(target.type):
        return [tensor]
    buffers.write(tensor, target)
    return []


def _like(target: ir.Value) -> ir.Type:
    return types.tensor(types.shape(target.type), types.element(target.type))


@registry.replacement("linalg.pack")
def _pack(op: ir.Operation) -> list[ir.Value]:
    (source,), (target,), padding, _ = walk.segments(op)
    tiled, sizes, extents = walk.integers(op, "inner_dims_pos"), *map(build.dims, (source, target))
    rank = len(sizes)

    def element(at: list[ir.Value]) -> ir.Value:
        place = [at[_outer_order(op, rank).index(axis)] for axis in range(rank)]
        inside = build.constant(1, types.integer(1))
        for axis, tile, index in zip(tiled, extents[rank:], at[rank:], strict=True):
            place[axis] = build.arith("addi", build.arith("muli", place[axis], tile), index)
            fits = build.cmpi("ult", place[axis], build.index(sizes[axis]))
            inside = build.arith("andi", inside, fits)
        if not padding:
            return buffers.load(source, place)
        return build.if_else(inside, lambda: [buffers.load(source, place)], lambda: padding).result

    return _delivered(tabulate(extents, _like(target), element), target)


@registry.replacement("linalg.unpack")
def _unpack(op: ir.Operation) -> list[ir.Value]:
    source, target, *_ = op.operands
    tiled, extents = walk.integers(op, "inner_dims_pos"), build.dims(target)
    tiles = build.dims(source)[len(extents) :]

    def element(at: list[ir.Value]) -> ir.Value:
        outer, inner = list(at), []
        for axis, tile in zip(tiled, tiles, strict=True):
            outer[axis] = build.arith("divui", at[axis], tile)
            inner.append(build.arith("remui", at[axis], tile))
        return buffers.load(source, [*(outer[x] for x in _outer_order(op, len(at))), *inner])

    return _delivered(tabulate(extents, _like(target), element), target)
