"""Building, at run time, where a strided part of one buffer lies in another of the same shape."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial, reduce
from typing import NamedTuple

from mlir import ir

from enzyme_mlir.ir import build, types
from enzyme_mlir.ir.addresses import offset_range
from enzyme_mlir.ir.build import Extent

_add, _sub, _mul = (partial(build.arith, name) for name in ("addi", "subi", "muli"))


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
        return _all([_compare("sgt", self.extent, 1), _compare("ne", self.old, 0)])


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
    is_scaled = _all(
        build.arith("ori", _compare("sle", x.extent, 1), _compare("eq", x.new, _mul(factor, x.old)))
        for x in axes
    )

    def scaled() -> list[ir.Value]:
        fits = _lies_within(offset_range(*part), *offset_range(0, extents, old))
        fits = fits if is_lane else build.arith("ori", fits, _compare("eq", factor, 1))
        return [fits, *(_mul(factor, x) for x in (part.offset, *part.strides))]

    found = build.if_else(is_scaled, scaled, partial(_by_indices, part, axes))
    fits, offset, *strides = found.results
    for size in part.sizes:
        fits = build.arith("ori", fits, _compare("eq", size, 0))
    return Part(offset, part.sizes, strides), fits


def _by_indices(part: Part, axes: Sequence[_Axis]) -> list[ir.Value]:
    """Build whether the indices of `part` are affine, and its new offset and strides if so."""
    first = _indices(part.offset, axes)
    steps = [list(map(_sub, _indices(_add(part.offset, x), axes), first)) for x in part.strides]
    old, new = [axis.old for axis in axes], [axis.new for axis in axes]
    tests = [_compare("eq", _dot(first, old), part.offset)]
    for size, stride, step in zip(part.sizes, part.strides, steps, strict=True):
        is_unused = _compare("sle", size, 1)
        tests.append(build.arith("ori", is_unused, _compare("eq", _dot(step, old), stride)))
    for k, axis in enumerate(axes):
        reached = offset_range(first[k], part.sizes, [step[k] for step in steps])
        tests.append(_lies_within(reached, 0, _sub(axis.extent, 1)))
    return [_all(tests), *(_dot(x, new) for x in (first, *steps))]


def _indices(offset: Extent, axes: Sequence[_Axis]) -> list[ir.Value]:
    """Build the indices of the element at `offset`, dividing by the largest stride first."""
    zero, one = build.index(0), build.index(1)
    lowest, _ = offset_range(0, [axis.extent for axis in axes], [axis.old for axis in axes])
    rest, indices = _sub(offset, lowest), [zero] * len(axes)
    steps = [build.select(x.tells, build.arith("maxsi", x.old, _sub(0, x.old)), zero) for x in axes]
    for _ in axes:
        fitting = (build.select(_compare("sle", step, rest), step, zero) for step in steps)
        largest = reduce(partial(build.arith, "maxsi"), fitting, one)
        count = build.arith("divsi", rest, largest)
        rest = _sub(rest, _mul(count, largest))
        for k, step in enumerate(steps):
            indices[k] = _add(indices[k], build.select(_compare("eq", step, largest), count, zero))
    return [
        build.select(_compare("slt", axis.old, 0), _sub(_sub(axis.extent, 1), index), index)
        for axis, index in zip(axes, indices, strict=True)
    ]


def _lies_within(ends: tuple[ir.Value, ir.Value], least: Extent, most: Extent) -> ir.Value:
    return _all([_compare("sge", ends[0], least), _compare("sle", ends[1], most)])


def _dot(these: Sequence[ir.Value], those: Sequence[ir.Value]) -> ir.Value:
    return reduce(_add, map(_mul, these, those), build.index(0))


def _compare(predicate: str, a: Extent, b: Extent) -> ir.Value:
    return build.cmpi(predicate, build.index(a), build.index(b))


def _all(tests: Iterable[ir.Value]) -> ir.Value:
    return reduce(partial(build.arith, "andi"), tests, build.constant(1, types.integer(1)))
