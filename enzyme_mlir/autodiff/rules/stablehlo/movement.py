"""Ops that move elements to places that are known beforehand."""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.autodiff.batch.batch_mode import Batch
from enzyme_mlir.autodiff.rules.stablehlo.common import lift, linear, prefixed, shifted
from enzyme_mlir.ir import build, hlo, types, walk

_PADDINGS = ("edge_padding_low", "edge_padding_high", "interior_padding")


@linear("stablehlo.broadcast_in_dim")
def _broadcast_adjoint(op: ir.Operation, seed: ir.Value, _: int) -> ir.Value:
    extents, axes = hlo.shape(op.operands[0]), walk.integers(op, "broadcast_dimensions")
    kept = [x for x, extent in zip(axes, extents, strict=True) if extent == hlo.shape(seed)[x]]
    if summed := hlo.others(hlo.rank(seed), kept):
        seed = hlo.reduce(seed, summed)
    return hlo.reshape(hlo.transpose(seed, [sorted(kept).index(axis) for axis in kept]), extents)


@Batch.rules("stablehlo.broadcast_in_dim")
def _batch_broadcast(b: Batch, op: ir.Operation) -> None:
    axes = hlo.shifted(walk.integers(op, "broadcast_dimensions"))
    lift(b, op, [], broadcast_dimensions=build.i64s([0, *axes]))


@linear("stablehlo.reshape")
def _reshape_adjoint(op: ir.Operation, seed: ir.Value, _: int) -> ir.Value:
    return hlo.reshape(seed, hlo.shape(op.operands[0]))


@Batch.rules("stablehlo.reshape")
def _batch_reshape(b: Batch, op: ir.Operation) -> None:
    lift(b, op, [])


@linear("stablehlo.transpose")
def _transpose_adjoint(op: ir.Operation, seed: ir.Value, _: int) -> ir.Value:
    return hlo.untranspose(seed, walk.integers(op, "permutation"))


@Batch.rules("stablehlo.transpose")
def _batch_transpose(b: Batch, op: ir.Operation) -> None:
    lift(b, op, [], permutation=build.i64s([0, *hlo.shifted(walk.integers(op, "permutation"))]))


@linear("stablehlo.reverse")
def _reverse_adjoint(op: ir.Operation, seed: ir.Value, _: int) -> ir.Value:
    return hlo.reverse(seed, walk.integers(op, "dimensions"))


@Batch.rules("stablehlo.reverse")
def _batch_reverse(b: Batch, op: ir.Operation) -> None:
    lift(b, op, [], dimensions=shifted(op, "dimensions"))


@linear("stablehlo.slice")
def _slice_adjoint(op: ir.Operation, seed: ir.Value, _: int) -> ir.Value:
    starts, strides = walk.integers(op, "start_indices"), walk.integers(op, "strides")
    axes = zip(hlo.shape(op.operands[0]), hlo.shape(seed), starts, strides, strict=True)
    widths = [(low, n - low - hlo.dilated(taken, step), step - 1) for n, taken, low, step in axes]
    return hlo.pad(seed, 0, widths)


@Batch.rules("stablehlo.slice")
def _batch_slice(b: Batch, op: ir.Operation) -> None:
    firsts = {"start_indices": 0, "limit_indices": b.size, "strides": 1}
    lift(b, op, [], **{name: prefixed(first, op, name) for name, first in firsts.items()})


def _widths(op: ir.Operation) -> list[tuple[int, int, int]]:
    low, high, gap = (walk.integers(op, name) for name in _PADDINGS)
    return list(zip(low, high, gap, strict=True))


def _is_padding(op: ir.Operation, extents: list[int]) -> ir.Value:
    """Return which elements of the result hold the padding value, for an input of these extents."""
    return hlo.pad(hlo.constant(0, types.tensor(extents, types.integer(1))), 1, _widths(op))


@linear("stablehlo.pad")
def _pad_adjoint(op: ir.Operation, seed: ir.Value, position: int) -> ir.Value:
    if position == 1:
        padding = hlo.select(_is_padding(op, hlo.shape(op.operands[0])), seed, 0)
        return hlo.reduce(padding, range(hlo.rank(seed)))
    widths = _widths(op)
    # Negative padding has cut elements off, which come back as zeros.
    whole = hlo.pad(seed, 0, [(max(-low, 0), max(-high, 0), 0) for low, high, _ in widths])
    axes = zip(hlo.shape(whole), widths, strict=True)
    ranges = [range(max(low, 0), n - max(high, 0), gap + 1) for n, (low, high, gap) in axes]
    return hlo.window(whole, ranges)


@Batch.rules("stablehlo.pad")
def _batch_pad(b: Batch, op: ir.Operation) -> None:
    source, filler = op.operands
    if not b.has_lanes(filler):
        lift(b, op, [], **{name: prefixed(0, op, name) for name in _PADDINGS})
        return
    padded = hlo.pad(b.widen(source), 0, [(0, 0, 0), *_widths(op)])
    extents = hlo.shape(padded)
    mask = _is_padding(op, types.shape(b.single_type(source)))
    mask = hlo.broadcast(mask, extents, range(1, len(extents)))
    b.replace(op, [hlo.select(mask, hlo.broadcast(filler, extents, [0]), padded)])


@linear("stablehlo.concatenate")
def _concatenate_adjoint(op: ir.Operation, seed: ir.Value, position: int) -> ir.Value:
    axis = hlo.integer(op, "dimension")
    *before, own = (hlo.shape(operand)[axis] for operand in list(op.operands)[: position + 1])
    return hlo.along(seed, axis, slice(sum(before), sum(before) + own))


@Batch.rules("stablehlo.concatenate")
def _batch_concatenate(b: Batch, op: ir.Operation) -> None:
    lift(b, op, range(len(op.operands)), dimension=build.i64(hlo.integer(op, "dimension") + 1))
