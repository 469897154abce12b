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


def _layout(type_: ir.Type) -> _Layout:
    if not types.is_aggregate(type_):
        count = math.prod(type_.shape) if isinstance(type_, ir.VectorType) else 1
        size = 1 << (count * (types.byte_size(types.element(type_)) or 8) - 1).bit_length()
        return _Layout(size, size, [])
    members = types.members(type_)
    layouts = {member: _layout(member) for member in set(members)}
    is_packed, offsets, end, most = getattr(type_, "packed", False), [], 0, 1
    for size, alignment, _ in map(layouts.__getitem__, members):
        alignment = 1 if is_packed else alignment
        offsets.append(end + -end % alignment)
        end, most = offsets[-1] + size, max(most, alignment)
    return _Layout(end + -end % most, most, offsets)


def size_of(type_: ir.Type) -> int:
    return _layout(type_).size


def scalars_in(type_: ir.Type) -> set[ir.Type]:
    """Return the types of the numbers and pointers that make up `type_`."""
    if not types.is_aggregate(type_):
        return {types.element(type_)}
    return {scalar for member in set(types.members(type_)) for scalar in scalars_in(member)}


def constant_of(value: ir.Value) -> int | None:
    op = walk.definer(value)
    is_llvm = op is not None and op.name == "llvm.mlir.constant"
    number = op.attributes["value"] if op is not None and is_llvm else None
    return number.value if isinstance(number, ir.IntegerAttr) else walk.constant_int(value)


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
        offsets = _layout(type_).offsets
        if index is None or not 0 <= index < len(offsets):
            return None
        total, type_ = total + offsets[index], types.members(type_)[index]
    return total
