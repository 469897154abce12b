"""Run-time checks, for mistakes that would give a wrong derivative and that types don't show."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

from mlir import ir

from enzyme_mlir.ir import build, types
from enzyme_mlir.ir.addresses import Metadata
from enzyme_mlir.ir.footprints import Footprint


def same_extents(a: Sequence[build.Extent], b: Sequence[build.Extent], message: str) -> None:
    for x, y in zip(a, b, strict=True):
        if not (isinstance(x, int) and isinstance(y, int) and x == y):
            build.require(build.cmpi("eq", x, y), message)


def same_shape(primal: ir.Value, derivative: ir.Value, what: str) -> None:
    message = f"{what} does not have the shape of its primal"
    same_extents(build.dims(primal), build.dims(derivative), message)


def has_layout(buffer: ir.Value, type_: ir.Type, message: str) -> None:
    """Check that casting `buffer` to `type_` states no false stride or offset."""
    found, wanted = Metadata.of(buffer), types.layout(type_)
    pairs = zip([found.offset, *found.strides], [wanted.offset, *wanted.strides], strict=True)
    for value, number in pairs:
        if number != types.DYNAMIC:
            same_extents([value], [number], message)


def can_collapse(buffer: ir.Value, groups: Sequence[Sequence[int]], message: str) -> None:
    """Check that the dimensions in each group follow one another in memory."""
    _, sizes, strides = Metadata.of(buffer)
    static = types.shape(buffer.type)
    for group in groups:
        axes = [axis for axis in group if static[axis] != 1]
        for outer, inner in pairwise(axes):
            span = build.arith("muli", strides[inner], sizes[inner])
            fits = build.cmpi("eq", strides[outer], span)
            unused = build.cmpi("ule", sizes[outer], 1)
            build.require(build.arith("ori", fits, unused), message)


def disjoint(a: ir.Value, b: ir.Value, message: str) -> None:
    build.require(Footprint.of(a).is_apart_from(Footprint.of(b)), message)
