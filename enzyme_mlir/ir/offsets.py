"""Where the parts of `llvm` types lie, on a 64-bit target with natural alignment."""

from __future__ import annotations

import math
from typing import NamedTuple

from mlir import ir

from enzyme_mlir.ir import types, walk

_DYNAMIC_INDEX = -(1 << 31)


class _Layout(NamedTuple):
    size: int
    alignment: int
    offsets: list[int]
    """Those of a struct's members."""


def _array(type_: ir.Type) -> tuple[int, ir.Type] | None:
    """Return the length and the element of an `!llvm.array`, without listing its members."""
    if not types.is_aggregate(type_) or not (text := str(type_)).startswith("!llvm.array"):
        return None
    count, _, entry = text.removeprefix("!llvm.array<")[:-1].partition(" x ")
    (element,) = types.members(ir.Type.parse(f"!llvm.struct<({entry})>", type_.context))
    return int(count), element


def _layout(type_: ir.Type) -> _Layout:
    if not types.is_aggregate(type_):
        count = math.prod(type_.shape) if isinstance(type_, ir.VectorType) else 1
        size = 1 << (count * (types.byte_size(types.element(type_)) or 8) - 1).bit_length()
        return _Layout(size, size, [])
    if (array := _array(type_)) is not None:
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
        return {types.element(type_)}
    members = types.members(type_) if (array := _array(type_)) is None else [array[1]]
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


def distance(op: ir.Operation) -> int | None:
    """Return the bytes that an `llvm.getelementptr` adds, if they are known."""
    values = iter(list(op.operands)[1:])
    first, *inner = (
        constant_of(next(values)) if index == _DYNAMIC_INDEX else index
        for index in walk.integers(op, "rawConstantIndices") or [0]
    )
    if first is None:
        return None
    type_ = ir.TypeAttr(op.attributes["elem_type"]).value
    total = first * size_of(type_)
    for index in inner:
        if index is None:
            return None
        if (array := _array(type_)) is None:
            total, type_ = total + _layout(type_).offsets[index], types.members(type_)[index]
        else:
            total, type_ = total + index * size_of(array[1]), array[1]
    return total
