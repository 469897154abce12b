"""Building, at run time, where a strided part of one buffer lies in another of the same shape."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce
from typing import NamedTuple

from mlir import ir

from enzyme_mlir.ir import build
from enzyme_mlir.ir.addresses import offset_range
from enzyme_mlir.ir.build import Extent

_add, _sub, _mul, _or = (partial(build.arith, name) for name in ("addi", "subi", "muli", "ori"))


class Part(NamedTuple):
    """Elements of a buffer, by their distances in memory from its first one."""

    offset: Extent
    sizes: Sequence[Extent]
    strides: Sequence[Extent]


class _Axis(NamedTuple):
    extent: ir.Value
    old: ir.Value
    new: ir.Value

    @property
    def tells(self) -> ir.Value:
        """Build whether the index along this axis changes the old address."""
        return build.all_of([build.cmpi("sgt", self.extent, 1), build.cmpi("ne", self.old, 0)])


def relocate(
    part: Part,
    extents: Sequence[Extent],
    old: Sequence[Extent],
    new: Sequence[Extent],
    is_lane: bool,
) -> tuple[Part, ir.Value]:
    """Return `part` of a buffer with `old` strides as a part of one with `new`, and if it is one.

    If one factor takes the old strides to the new, it may run over the end of a row. If they are
    the same, it may even leave the buffer, unless that `is_lane` and so lies among others.
    """
    axes = [_Axis(*map(build.index, axis)) for axis in zip(extents, old, new, strict=True)]
    factor = build.index(1)
    for axis in axes:
        ratio = build.arith("divsi", axis.new, build.select(axis.tells, axis.old, build.index(1)))
        factor = build.select(axis.tells, ratio, factor)
    is_scaled = build.all_of(
        _or(build.cmpi("sle", x.extent, 1), build.cmpi("eq", x.new, _mul(factor, x.old)))
        for x in axes
    )

    def scaled() -> list[ir.Value]:
        fits = _lies_within(offset_range(*part), *offset_range(0, extents, old))
        fits = fits if is_lane else _or(fits, build.cmpi("eq", factor, 1))
        return [fits, *(_mul(factor, x) for x in (part.offset, *part.strides))]

    found = build.if_else(is_scaled, scaled, partial(_by_indices, part, axes))
    fits, offset, *strides = found.results
    for size in part.sizes:
        fits = _or(fits, build.cmpi("eq", size, 0))
    return Part(offset, part.sizes, strides), fits


def _by_indices(part: Part, axes: Sequence[_Axis]) -> list[ir.Value]:
    """Build whether the indices of `part` are affine, and its new offset and strides if so."""
    first = _indices(part.offset, axes)
    steps = [list(map(_sub, _indices(_add(part.offset, x), axes), first)) for x in part.strides]
    old, new = [axis.old for axis in axes], [axis.new for axis in axes]
    tests = [build.cmpi("eq", _dot(first, old), part.offset)]
    for size, stride, step in zip(part.sizes, part.strides, steps, strict=True):
        is_unused = build.cmpi("sle", size, 1)
        tests.append(_or(is_unused, build.cmpi("eq", _dot(step, old), stride)))
    for k, axis in enumerate(axes):
        reached = offset_range(first[k], part.sizes, [step[k] for step in steps])
        tests.append(_lies_within(reached, 0, _sub(axis.extent, 1)))
    return [build.all_of(tests), *(_dot(x, new) for x in (first, *steps))]


def _indices(offset: Extent, axes: Sequence[_Axis]) -> list[ir.Value]:
    """Build the indices of the element at `offset`, dividing by the largest stride first."""
    zero, one = build.index(0), build.index(1)
    lowest, _ = offset_range(0, [axis.extent for axis in axes], [axis.old for axis in axes])
    rest, indices = _sub(offset, lowest), [zero] * len(axes)
    steps = [build.select(x.tells, build.arith("maxsi", x.old, _sub(0, x.old)), zero) for x in axes]
    for _ in axes:
        fitting = (build.select(build.cmpi("sle", step, rest), step, zero) for step in steps)
        largest = reduce(partial(build.arith, "maxsi"), fitting, one)
        count = build.arith("divsi", rest, largest)
        rest = _sub(rest, _mul(count, largest))
        for k, step in enumerate(steps):
            indices[k] = _add(
                indices[k], build.select(build.cmpi("eq", step, largest), count, zero)
            )
    return [
        build.select(build.cmpi("slt", axis.old, 0), _sub(_sub(axis.extent, 1), index), index)
        for axis, index in zip(axes, indices, strict=True)
    ]


def _lies_within(ends: tuple[ir.Value, ir.Value], least: Extent, most: Extent) -> ir.Value:
    return build.all_of([build.cmpi("sge", ends[0], least), build.cmpi("sle", ends[1], most)])


def _dot(these: Sequence[ir.Value], those: Sequence[ir.Value]) -> ir.Value:
    return reduce(_add, map(_mul, these, those), build.index(0))
