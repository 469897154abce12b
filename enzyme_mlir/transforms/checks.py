"""Run-time checks, for mistakes that would give a wrong derivative and that types don't show."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

from mlir import ir

from enzyme_mlir.ir import build, llvm, types
from enzyme_mlir.ir.addresses import Metadata, Span

STARTS_ONLY = "enzyme.starts_only"
"""Marks a check that two pointers are apart, which cannot know how far they reach."""


def same_extents(a: Sequence[build.Extent], b: Sequence[build.Extent], message: str) -> None:
    for x, y in zip(a, b, strict=True):
        if not (isinstance(x, int) and isinstance(y, int) and x == y):
            build.require(build.cmpi("eq", build.index(x), build.index(y)), message)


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
            unused = build.cmpi("ule", sizes[outer], build.index(1))
            build.require(build.arith("ori", fits, unused), message)


def disjoint(a: ir.Value, b: ir.Value, message: str) -> None:
    """Check that two buffers don't overlap, or if one may have gaps, that they start apart."""
    apart = _certain_span(a).is_apart_from(_certain_span(b))
    marks: dict[str, ir.Attribute] = {"msg": ir.StringAttr.get(message)}
    if types.is_pointer(a.type) and types.is_pointer(b.type):
        marks[STARTS_ONLY] = ir.UnitAttr.get()
    build.op("cf.assert", [apart], attributes=marks)


def _certain_span(buffer: ir.Value) -> Span:
    """Return a range that holds nothing but cells of `buffer`."""
    if types.is_pointer(buffer.type):
        # Its extent is unknown: take one byte, or none for a null pointer.
        start = build.cast_integer(llvm.address(buffer), types.index())
        return Span(start, build.arith("addi", start, build.arith("minui", start, 1)))
    offset, sizes, _ = Metadata.of(buffer)
    count = build.index(1)
    for extent in sizes:
        count = build.arith("muli", count, extent)
    strides, plain = types.layout(buffer.type).strides, types.row_major(types.shape(buffer.type))
    is_dense = strides == plain.strides and types.DYNAMIC not in strides
    if not (is_dense or types.has_identity_layout(buffer.type)):
        count = build.arith("minui", count, 1)
    return Span.between(buffer, offset, build.arith("addi", offset, count))
