"""Where the parts of `llvm` types lie, on a 64-bit target with natural alignment."""

from __future__ import annotations

import math
from typing import NamedTuple

from mlir import ir

from enzyme_mlir.ir import llvm, types, walk


class _Layout(NamedTuple):
    size: int
    alignment: int
    offsets: list[int]
    """Those of a struct's members."""


def _layout(type_: ir.Type) -> _Layout:
    if not types.is_aggregate(type_):
        count = math.prod(type_.shape) if isinstance(type_, ir.VectorType) else 1
        size = 1 << (count * (types.byte_size(types.element_or_self(type_)) or 8) - 1).bit_length()
        return _Layout(size, size, [])
    if (array := types.array_parts(type_)) is not None:
        size, alignment, _ = _layout(array[1])
        return _Layout(array[0] * size, alignment, [])
    is_packed, offsets, end, most = getattr(type_, "packed", False), [], 0, 1
    for size, alignment, _ in map(_layout, types.members(type_)):
        alignment = 1 if is_packed else alignment
        offsets.append(end + -end % alignment)
        end, most = offsets[-1] + size, max(most, alignment)
    return _Layout(end + -end % most, most, offsets)


def size_of(type_: ir.Type) -> int:
    return _layout(type_).size


def stored_size(type_: ir.Type) -> int:
    """Return the bytes that a load or store touches, which leave out the padding of a vector."""
    if not isinstance(type_, ir.VectorType):
        return types.byte_size(type_) or size_of(type_)
    element = type_.element_type
    bits = element.width if isinstance(element, (ir.IntegerType, ir.FloatType)) else 64
    return -(-math.prod(type_.shape) * bits // 8)


def scalars_in(type_: ir.Type) -> set[ir.Type]:
    """Return the types of the numbers and pointers that make up `type_`."""
    if not types.is_aggregate(type_):
        return {types.element_or_self(type_)}
    members = types.members(type_) if (array := types.array_parts(type_)) is None else [array[1]]
    return {scalar for member in set(members) for scalar in scalars_in(member)}


def constant_of(value: ir.Value) -> int | None:
    op = walk.definer(value)
    is_llvm = op is not None and op.name == "llvm.mlir.constant"
    number = op.attributes["value"] if op is not None and is_llvm else None
    return number.value if isinstance(number, ir.IntegerAttr) else walk.constant_int(value)


def static_length(op: ir.Operation) -> int | None:
    """Return the bytes that a `memcpy`, `memset` or the like writes, if they are known."""
    if "len" in op.attributes:
        return ir.IntegerAttr(op.attributes["len"]).value
    return constant_of(op.operands[2])


class Offset(NamedTuple):
    """What is known of a number of bytes: it is `base + k * step + j`, with `j` up to `spread`.

    `k` is any integer, and both it and `j` change the number only by multiples of `grain`.
    """

    base: int = 0
    step: int = 0
    spread: int = 0
    grain: int = 0

    @property
    def exact(self) -> int | None:
        return None if self.grain else self.base

    def plus(self, other: Offset) -> Offset:
        step, grain = math.gcd(self.step, other.step), math.gcd(self.grain, other.grain)
        spread = 0 if step == grain else self.spread + other.spread
        return Offset(self.base + other.base, step, spread, grain)

    def minus(self, other: Offset) -> Offset:
        return self.plus(other._replace(base=-other.base - other.spread))

    def joined(self, other: Offset) -> Offset:
        """Return what holds for both. Repeating this soon reaches a fixpoint."""
        shift = other.base - self.base
        step, grain = (
            math.gcd(self.step, other.step, shift),
            math.gcd(self.grain, other.grain, shift),
        )
        if other.spread > self.spread or step == grain:
            return Offset(self.base, grain, 0, grain)
        return Offset(self.base, step, self.spread, grain)

    def may_be(self, number: int) -> bool:
        rest = number - self.base
        if self.grain and rest % self.grain:
            return False
        return 0 <= (rest % self.step if self.step else rest) <= self.spread


def _factor(index: ir.Value) -> int:
    """Return a number that `index` is a multiple of."""
    op = walk.definer(index)
    if op is None or op.name not in ("arith.muli", "arith.shli", "llvm.mul", "llvm.shl"):
        return 1
    number = constant_of(op.operands[1])
    if number is None or number <= 0:
        return 1
    return number if ".mul" in op.name else 1 << min(number, 32)


def distance(op: ir.Operation) -> Offset:
    """Return what an `llvm.getelementptr` adds. An index into an array is taken to fit it."""
    values, total = iter(list(op.operands)[1:]), Offset()
    type_ = ir.TypeAttr(op.attributes["elem_type"]).value
    for depth, raw in enumerate(walk.integers(op, "rawConstantIndices")):
        value = next(values) if raw == llvm.DYNAMIC_INDEX else None
        index = raw if value is None else constant_of(value)
        if (array := types.array_parts(type_) if depth else (0, type_)) is None:
            if index is None or not types.is_aggregate(type_):
                return Offset(0, 1, 0, 1)
            total = total.plus(Offset(_layout(type_).offsets[index]))
            type_ = types.members(type_)[index]
            continue
        length, type_ = array
        size = size_of(type_)
        if value is None or index is not None:
            total = total.plus(Offset((index or 0) * size))
        elif length > 1:  # C ends a struct with a shorter array to give it any length.
            total = total.plus(Offset(0, 0, (length - 1) * size, size))
        else:
            total = total.plus(Offset(0, size * _factor(value), 0, size * _factor(value)))
    return total
