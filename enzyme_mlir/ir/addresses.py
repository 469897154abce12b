"""Building what tells, at run time, where the elements of a buffer lie."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from mlir import ir

from enzyme_mlir.ir import build, types


def element_bytes(element: ir.Type) -> int:
    """Return the distance between two elements in a buffer, which LLVM pads to a power of two."""
    if isinstance(element, ir.MemRefType):
        return 8 * (3 + 2 * element.rank)
    rows, size = 1, types.byte_size(types.element_or_self(element)) or 8
    if isinstance(element, ir.VectorType) and element.shape:
        rows, size = math.prod(element.shape[:-1]), size * element.shape[-1]
    return rows << (size - 1).bit_length()


class Metadata(NamedTuple):
    offset: ir.Value
    sizes: list[ir.Value]
    strides: list[ir.Value]

    @staticmethod
    def of(buffer: ir.Value) -> Metadata:
        rank = len(types.shape(buffer.type))
        base = types.memref([], types.element(buffer.type), like=buffer.type)
        results = [base, *[types.index()] * (1 + 2 * rank)]
        _, offset, *rest = build.op("memref.extract_strided_metadata", [buffer], results).results
        return Metadata(offset, list(rest[:rank]), list(rest[rank:]))


def layout_of(buffer: ir.Value) -> tuple[build.Extent, list[build.Extent]]:
    """Return the offset and the strides of `buffer`: from its type, as far as that tells."""
    stated = types.layout(buffer.type)
    if types.DYNAMIC not in (stated.offset, *stated.strides):
        return stated.offset, list(stated.strides)
    found = Metadata.of(buffer)
    pairs = zip([stated.offset, *stated.strides], [found.offset, *found.strides], strict=True)
    offset, *strides = (value if number == types.DYNAMIC else number for number, value in pairs)
    return offset, strides


def offset_range(
    offset: build.Extent, sizes: Sequence[build.Extent], strides: Sequence[build.Extent]
) -> tuple[ir.Value, ir.Value]:
    """Build the least and the greatest offset of an element in a layout that is not empty."""
    first = last = build.index(offset)
    for extent, stride in zip(sizes, strides, strict=True):
        reach = build.arith("muli", build.arith("subi", extent, 1), stride)
        first = build.arith("addi", first, build.arith("minsi", reach, 0))
        last = build.arith("addi", last, build.arith("maxsi", reach, 0))
    return first, last


class Span(NamedTuple):
    """A range of addresses."""

    start: ir.Value
    end: ir.Value

    @staticmethod
    def of(buffer: ir.Value) -> Span:
        """Return a range that holds every element of `buffer`."""
        first, last = offset_range(*Metadata.of(buffer))
        return Span.between(buffer, first, build.arith("addi", last, 1))

    @staticmethod
    def between(buffer: ir.Value, first: ir.Value, end: ir.Value) -> Span:
        """Return the range between two offsets, which count elements."""
        size = element_bytes(types.element(buffer.type))
        base = build.value("memref.extract_aligned_pointer_as_index", [buffer], types.index())
        return Span(
            *(build.arith("addi", base, build.arith("muli", x, size)) for x in (first, end))
        )

    def is_apart_from(self, other: Span) -> ir.Value:
        is_below = build.cmpi("ule", self.end, other.start)
        return build.arith("ori", is_below, build.cmpi("ule", other.end, self.start))


def has_distinct_elements(buffer: ir.Value) -> ir.Value:
    """Build whether each stride of `buffer` steps over all that its smaller ones reach."""
    if types.has_identity_layout(buffer.type):
        return build.truth(True)
    _, sizes, strides = Metadata.of(buffer)
    steps = [build.arith("maxsi", x, build.arith("subi", 0, x)) for x in strides]
    lasts = [build.arith("subi", extent, 1) for extent in sizes]
    found = []
    for axis, step in enumerate(steps):
        reach = zero = build.index(0)
        for other in (k for k in range(len(steps)) if k != axis):
            below = build.select(build.cmpi("sle", steps[other], step), steps[other], zero)
            reach = build.arith("addi", reach, build.arith("muli", below, lasts[other]))
        is_unused, is_clear = build.cmpi("sle", lasts[axis], zero), build.cmpi("slt", reach, step)
        found.append(build.arith("ori", is_unused, is_clear))
    return build.all_of(found)
