"""Recognizes a StableHLO tensor that a loop fills one row at a time, as a scan does its outputs."""

from __future__ import annotations

from typing import NamedTuple

from mlir import ir

from enzyme_mlir.analysis.joins import Range
from enzyme_mlir.ir import hlo, walk

_CASTS = ("arith.index_cast", "tensor.from_elements", "stablehlo.convert")
_SIGNS = {"stablehlo.add": 1, "stablehlo.subtract": -1}


def numbers_of_type(value: ir.Value) -> range:
    """Return the integers that an element of `value` can hold."""
    element = hlo.element_type(value)
    if not isinstance(element, ir.IntegerType) or element.width == 1:
        return range(-(1 << 63), 1 << 63) if isinstance(element, ir.IndexType) else range(0)
    half = 1 << (element.width - 1)
    return range(2 * half) if element.is_unsigned else range(-half, half)


def affine(value: ir.Value, base: ir.Value, span: range = range(0)) -> tuple[int, int] | None:
    """Return `a` and `b` if the integer `value` is `a * base + b`.

    Given the `span` of `base`, that is so without wrapping round, and may go through conversions.
    """
    if value == base:
        return 1, 0
    if not (numbers := numbers_of_type(value)) or (op := walk.definer(value)) is None:
        return None
    if (number := hlo.number_in(value)) is not None:
        return 0, int(number)
    found = affine(op.operands[0], base, span) if op.name in _CASTS and span else None
    if op.name in _SIGNS:
        (x, y), sign = (affine(each, base, span) for each in op.operands), _SIGNS[op.name]
        found = x and y and (x[0] + sign * y[0], x[1] + sign * y[1])
    if found and span and any(found[0] * x + found[1] not in numbers for x in (span[0], span[-1])):
        return None
    return found


class Rows(NamedTuple):
    """Where a dynamic update starts along one axis, in each iteration."""

    axis: int
    starts: range


def rows_of(carry: ir.Value, iv: ir.Value, span: range) -> Rows | None:
    """Return the rows that a loop writes, if one dynamic update is all that it does to a `carry`
    and no two iterations write the same element. `iv` takes the values of `span`.
    """
    body = walk.block_of(carry)
    end, users = walk.ops(body)[-1], walk.users(carry)
    if not span or [x.name for x in users] != ["stablehlo.dynamic_update_slice"]:
        return None
    (table, row, *starts), result = users[0].operands, users[0].result
    position = list(body.arguments).index(carry) - len(body.arguments) + len(end.operands)
    if table != carry or walk.users(result) != [end] or end.operands[position] != result:
        return None
    for axis, (start, size) in enumerate(zip(starts, hlo.shape(row), strict=True)):
        slope, offset = affine(start, iv, span) or (0, 0)
        first, last = (slope * x + offset for x in (span[0], span[-1]))
        step, room = slope * span.step, hlo.shape(table)[axis] - size
        if abs(step) >= max(size, 1) and 0 <= first <= room and 0 <= last <= room:
            return Rows(axis, range(first, last + step, step))
    return None


def filled_row_by_row(update: ir.Operation) -> ir.Value | None:
    """Return what a carry of an `scf.for` starts as, if this update writes its `rows_of`."""
    table, loop, arguments = update.operands[0], update.parent, list(update.block.arguments)
    if loop is None or loop.name != "scf.for" or table not in arguments:
        return None
    iterations = Range.of(loop)
    lower, step = map(walk.constant_int, (iterations.lower, iterations.step))
    if lower is None or step is None or not (count := iterations.static_count()):
        return None
    is_filled = rows_of(table, arguments[0], range(lower, lower + count * step, step)) is not None
    return loop.operands[2 + arguments.index(table)] if is_filled else None
