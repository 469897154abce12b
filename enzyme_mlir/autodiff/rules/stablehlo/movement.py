"""Ops that move elements to places that are known beforehand, or that are only hints."""

from __future__ import annotations

from collections.abc import Sequence

from mlir import ir

from enzyme_mlir.autodiff import registry
from enzyme_mlir.autodiff.batch.batch_mode import Batch
from enzyme_mlir.autodiff.forward import Forward
from enzyme_mlir.autodiff.reverse.reverse_mode import Reverse
from enzyme_mlir.autodiff.rules.linear import linear
from enzyme_mlir.autodiff.rules.stablehlo.common import ELEMENTWISE, PADDINGS, lift
from enzyme_mlir.autodiff.stablehlo import shardings
from enzyme_mlir.ir import build, hlo, types, walk

_SHARDINGS = ("sdy.sharding_constraint", "sdy.reshard")
_LIFTED = "broadcast_in_dim cholesky fft reshape reverse slice transpose".split()

Batch.rules(*ELEMENTWISE, "chlo.top_k", *(f"stablehlo.{name}" for name in _LIFTED))(lift)


@linear("stablehlo.broadcast_in_dim")
def _broadcast_adjoint(op: ir.Operation, seed: ir.Value, _: int) -> ir.Value:
    extents, axes = hlo.shape(op.operands[0]), walk.integers(op, "broadcast_dimensions")
    kept = [x for x, extent in zip(axes, extents, strict=True) if extent == hlo.shape(seed)[x]]
    if summed := hlo.others(hlo.rank(seed), kept):
        seed = hlo.reduce(seed, summed)
    return hlo.reshape(hlo.transpose(seed, [sorted(kept).index(axis) for axis in kept]), extents)


@linear("stablehlo.reshape")
def _reshape_adjoint(op: ir.Operation, seed: ir.Value, _: int) -> ir.Value:
    return hlo.reshape(seed, hlo.shape(op.operands[0]))


@linear("stablehlo.transpose")
def _transpose_adjoint(op: ir.Operation, seed: ir.Value, _: int) -> ir.Value:
    return hlo.untranspose(seed, walk.integers(op, "permutation"))


@linear("stablehlo.reverse")
def _reverse_adjoint(op: ir.Operation, seed: ir.Value, _: int) -> ir.Value:
    return hlo.reverse(seed, walk.integers(op, "dimensions"))


@linear("stablehlo.slice")
def _slice_adjoint(op: ir.Operation, seed: ir.Value, _: int) -> ir.Value:
    starts, strides = walk.integers(op, "start_indices"), walk.integers(op, "strides")
    axes = zip(hlo.shape(op.operands[0]), hlo.shape(seed), starts, strides, strict=True)
    widths = [(low, n - low - hlo.dilated(taken, step), step - 1) for n, taken, low, step in axes]
    return hlo.pad(seed, 0, widths)


def _widths(op: ir.Operation) -> list[tuple[int, int, int]]:
    low, high, gap = (walk.integers(op, name) for name in PADDINGS)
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
        lift(b, op, [0])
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
    lift(b, op, dimension=build.i64(hlo.integer(op, "dimension") + 1))


@linear(*_SHARDINGS)
def same_again(op: ir.Operation, seed: ir.Value, _: int) -> ir.Value:
    """An adjoint is sharded as its primal is."""
    copy = op.clone().operation
    copy.operands[0] = seed
    return copy.result


@Batch.rules(*_SHARDINGS)
def _batch_sharding(b: Batch, op: ir.Operation) -> None:
    lanes = "{?}" if op.name == "sdy.sharding_constraint" else "{}"
    lift(b, op, sharding=shardings.with_lanes(op.attributes["sharding"], lanes))


@Forward.rules("stablehlo.optimization_barrier")
def _barrier_forward(f: Forward, op: ir.Operation) -> None:
    for operand, result in zip(op.operands, op.results, strict=True):
        f.set_shadow(result, f.shadow(operand))


@Reverse.rules("stablehlo.optimization_barrier")
def _barrier_reverse(r: Reverse, op: ir.Operation) -> None:
    r.add_all(list(op.operands), [r.take(result) for result in op.results])


@Batch.rules("stablehlo.optimization_barrier")
def _batch_barrier(b: Batch, op: ir.Operation) -> None:
    b.widen_operands(op, [i for i, x in enumerate(op.results) if b.has_lanes(x)])
    b.retype(op.results)


@registry.lanes("stablehlo.optimization_barrier")
def _barrier_lanes(op: ir.Operation, size: int, mapped: Sequence[int]) -> Sequence[int]:
    return mapped
