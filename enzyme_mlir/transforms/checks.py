"""Run-time checks, for mistakes that would give a wrong derivative and that types don't show."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from mlir import ir

from enzyme_mlir.ir import build, llvm, types

STARTS_ONLY = "enzyme.starts_only"
"""Marks a check that two pointers are apart, which cannot know how far they reach."""


def same_extents(a: Sequence[build.Extent], b: Sequence[build.Extent], message: str) -> None:
    for x, y in zip(a, b, strict=True):
        if not (isinstance(x, int) and isinstance(y, int) and x == y):
            build.require(build.cmpi("eq", build.index(x), build.index(y)), message)


def same_shape(primal: ir.Value, derivative: ir.Value, what: str) -> None:
    message = f"{what} does not have the shape of its primal"
    same_extents(build.dims(primal), build.dims(derivative), message)


class _Metadata(NamedTuple):
    offset: ir.Value
    sizes: list[ir.Value]
    strides: list[ir.Value]


def _metadata(buffer: ir.Value) -> _Metadata:
    rank = len(types.shape(buffer.type))
    base = types.memref([], types.cell(buffer.type), like=buffer.type)
    results = [base, *[types.index()] * (1 + 2 * rank)]
    _, offset, *rest = build.op("memref.extract_strided_metadata", [buffer], results).results
    return _Metadata(offset, list(rest[:rank]), list(rest[rank:]))


def has_layout(buffer: ir.Value, type_: ir.Type, message: str) -> None:
    """Check that casting `buffer` to `type_` states no false stride or offset."""
    found, wanted = _metadata(buffer), types.layout(type_)
    pairs = zip([found.offset, *found.strides], [wanted.offset, *wanted.strides], strict=True)
    for value, number in pairs:
        if number != types.DYNAMIC:
            same_extents([value], [number], message)


def can_collapse(buffer: ir.Value, groups: Sequence[Sequence[int]], message: str) -> None:
    """Check that the dimensions in each group follow one another in memory."""
    _, sizes, strides = _metadata(buffer)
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
    (start_a, end_a), (start_b, end_b) = _addresses(a), _addresses(b)
    apart = build.arith("ori", build.cmpi("ule", end_a, start_b), build.cmpi("ule", end_b, start_a))
    marks: dict[str, ir.Attribute] = {"msg": ir.StringAttr.get(message)}
    if types.is_pointer(a.type) and types.is_pointer(b.type):
        marks[STARTS_ONLY] = ir.UnitAttr.get()
    build.op("cf.assert", [apart], attributes=marks)


def are_apart(a: ir.Value, b: ir.Value) -> ir.Value:
    """Build whether all cells of one buffer lie below all cells of the other."""
    (start_a, end_a), (start_b, end_b) = _span(a), _span(b)
    return build.arith("ori", build.cmpi("ule", end_a, start_b), build.cmpi("ule", end_b, start_a))


def has_distinct_cells(buffer: ir.Value) -> ir.Value:
    """Build whether each stride of `buffer` steps over all that its smaller ones reach."""
    found = build.constant(1, types.integer(1))
    if types.has_identity_layout(buffer.type):
        return found
    _, sizes, strides = _metadata(buffer)
    steps = [build.value("arith.maxsi", [x, build.arith("subi", 0, x)]) for x in strides]
    lasts = [build.arith("subi", extent, 1) for extent in sizes]
    for axis, step in enumerate(steps):
        reach = zero = build.index(0)
        for other in (k for k in range(len(steps)) if k != axis):
            below = build.select(build.cmpi("sle", steps[other], step), steps[other], zero)
            reach = build.arith("addi", reach, build.arith("muli", below, lasts[other]))
        is_unused = build.cmpi("sle", lasts[axis], zero)
        found = build.arith(
            "andi", found, build.arith("ori", is_unused, build.cmpi("slt", reach, step))
        )
    return found


def _span(buffer: ir.Value) -> tuple[ir.Value, ir.Value]:
    size = types.byte_size(types.cell(buffer.type))
    assert size is not None
    offset, sizes, strides = _metadata(buffer)
    first, end = offset, build.arith("addi", offset, 1)
    for extent, stride in zip(sizes, strides, strict=True):
        reach = build.arith("muli", build.arith("subi", extent, 1), stride)
        first = build.arith("addi", first, build.arith("minsi", reach, 0))
        end = build.arith("addi", end, build.arith("maxsi", reach, 0))
    base = build.value("memref.extract_aligned_pointer_as_index", [buffer], types.index())
    low, high = (build.arith("addi", base, build.arith("muli", x, size)) for x in (first, end))
    return low, high


def _addresses(buffer: ir.Value) -> tuple[ir.Value, ir.Value]:
    if types.is_pointer(buffer.type):
        # Its extent is unknown: take one byte, or none for a null pointer.
        start = build.cast_integer(llvm.address(buffer), types.index())
        return start, build.arith("addi", start, build.arith("minui", start, 1))
    size = types.byte_size(types.cell(buffer.type)) or 1
    offset, sizes, _ = _metadata(buffer)
    count = build.index(1)
    for extent in sizes:
        count = build.arith("muli", count, extent)
    strides, plain = types.layout(buffer.type).strides, types.row_major(types.shape(buffer.type))
    is_dense = strides == plain.strides and types.DYNAMIC not in strides
    if not (is_dense or types.has_identity_layout(buffer.type)):
        count = build.arith("minui", count, 1)
    base = build.value("memref.extract_aligned_pointer_as_index", [buffer], types.index())
    start = build.arith("addi", base, build.arith("muli", offset, size))
    return start, build.arith("addi", start, build.arith("muli", count, size))
