"""Recognizes a StableHLO tensor that a loop fills one row at a time, as a scan does its outputs."""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.analysis.joins import Range
from enzyme_mlir.ir import hlo, walk

_SAME_NUMBER = ("arith.index_cast", "tensor.from_elements", "stablehlo.convert")
_SIGNS = {"stablehlo.add": 1, "stablehlo.subtract": -1}


def _affine(index: ir.Value, iv: ir.Value) -> tuple[int, int] | None:
    """Return `a` and `b` if `index` is `a * induction variable + b`."""
    if index == iv:
        return 1, 0
    op, element = walk.definer(index), hlo.element_type(index)
    is_wide = isinstance(element, ir.IntegerType) and element.width >= 32
    if op is None or not is_wide:
        return None
    if (number := hlo.number_in(index)) is not None:
        return 0, int(number)
    if op.name in _SAME_NUMBER:
        return _affine(op.operands[0], iv)
    if op.name not in _SIGNS:
        return None
    (first, second), sign = (_affine(operand, iv) for operand in op.operands), _SIGNS[op.name]
    return first and second and (first[0] + sign * second[0], first[1] + sign * second[1])


def filled_row_by_row(update: ir.Operation) -> ir.Value | None:
    """Return what a carry starts as, if this `dynamic_update_slice` is all that its loop does to it
    and no two iterations write the same element.
    """
    (table, row, *starts), loop, body = update.operands, update.parent, update.block
    if loop is None or loop.name != "scf.for" or table not in list(body.arguments):
        return None
    position, end = list(body.arguments).index(table) - 1, walk.terminator(body)
    if walk.users(table) != [update] or walk.users(update.result) != [end]:
        return None
    iterations = Range.of(loop)
    lower, step, count = (
        *map(walk.constant_int, (iterations.lower, iterations.step)),
        iterations.static_count(),
    )
    if end.operands[position] != update.result or lower is None or step is None or not count:
        return None
    for start, size, extent in zip(starts, hlo.shape(row), hlo.shape(table), strict=True):
        slope, offset = _affine(start, body.arguments[0]) or (0, 0)
        ends = (slope * iv + offset for iv in (lower, lower + (count - 1) * step))
        if abs(slope * step) >= size and all(0 <= x <= extent - size for x in ends):
            return loop.operands[3 + position]
    return None
