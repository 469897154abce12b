"""The counter of a `stablehlo.while`, and the rows of arrays that it walks through."""

from __future__ import annotations

from typing import NamedTuple

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.ir import hlo, walk

_MIRRORED = {"LT": "GT", "LE": "GE", "GT": "LT", "GE": "LE"}


class Counter(NamedTuple):
    """A carry that changes by a constant, for as long as it compares so with a fixed limit."""

    position: int
    step: int
    direction: str
    first: ir.Value
    limit: ir.Value

    def values(self) -> range | None:
        """Return those of its iterations, if they are known and it does not wrap round."""
        first, limit = map(hlo.number_in, (self.first, self.limit))
        if first is None or limit is None:
            return None
        sign = 1 if self.step > 0 else -1
        if self.direction[0] == "LG"[sign > 0] or self.direction == "EQ":
            return None
        found = range(int(first), int(limit) + sign * (self.direction in ("LE", "GE")), self.step)
        last = found.start + len(found) * found.step
        is_reached = self.direction != "NE" or last == limit
        return found if is_reached and last in _numbers(hlo.element_type(self.first)) else None


def _numbers(element: ir.Type) -> range:
    integer = ir.IntegerType(element)
    half = 1 << (integer.width - 1)
    return range(2 * half) if integer.is_unsigned else range(-half, half)


def step_of(loop: ir.Operation, position: int) -> int | None:
    """Return the constant that each iteration adds to a carry that is one integer."""
    body = walk.body(loop, 1)
    carry, following = body.arguments[position], walk.ops(body)[-1].operands[position]
    if not _is_integer(carry) or (found := _affine(following, carry)) is None:
        return None
    return found[1] if found[0] == 1 else None


def counter_of(loop: ir.Operation) -> Counter | None:
    test, body = walk.blocks(loop)
    tested, yields = list(test.arguments), list(walk.ops(body)[-1].operands)
    compare = walk.definer(walk.ops(test)[-1].operands[0])
    if compare is None or compare.name != "stablehlo.compare":
        return None
    if not all(map(behaviour.is_pure, walk.ops(test))) or not _is_integer(compare.operands[0]):
        return None
    kind = "compare_type" in compare.attributes and hlo.keyword(compare, "compare_type")
    if kind == "UNSIGNED" and ir.IntegerType(hlo.element_type(compare.operands[0])).is_signless:
        return None
    (a, b), direction = compare.operands, hlo.keyword(compare, "comparison_direction")
    for carry, limit, how in ((a, b, direction), (b, a, _MIRRORED.get(direction, direction))):
        if carry in tested and (step := step_of(loop, position := tested.index(carry))):
            if limit in tested and yields[at := tested.index(limit)] == body.arguments[at]:
                limit = loop.operands[at]
            if walk.block_of(limit) != test or hlo.number_in(limit) is not None:
                return Counter(position, step, how, loop.operands[position], limit)
    return None


def _is_integer(value: ir.Value) -> bool:
    element = hlo.element_type(value)
    return isinstance(element, ir.IntegerType) and element.width > 1 and not hlo.rank(value)


def _affine(value: ir.Value, base: ir.Value, span: range | None = None) -> tuple[int, int] | None:
    """Return `(a, b)` if `value` is `a * base + b`.

    Given the `span` of `base`, that is so without wrapping round, and through conversions.
    """
    if value == base:
        return 1, 0
    if not _is_integer(value) or (op := walk.definer(value)) is None:
        return None
    if (number := hlo.number_in(value)) is not None:
        return 0, int(number)
    name, found = op.name.removeprefix("stablehlo."), None
    if name in ("convert", "bitcast_convert") and span:
        found = _affine(op.operands[0], base, span)
    elif name in ("add", "subtract") and (x := _affine(op.operands[0], base, span)):
        sign, y = 1 if name == "add" else -1, _affine(op.operands[1], base, span)
        found = y and (x[0] + sign * y[0], x[1] + sign * y[1])
    if found and span:
        ends = (found[0] * x + found[1] for x in (span[0], span[-1]))
        return found if all(x in _numbers(hlo.element_type(value)) for x in ends) else None
    return found


class Rows(NamedTuple):
    """The places along one axis that a dynamic slice or update visits, one in each iteration."""

    axis: int
    places: range


def rows_of(access: ir.Operation, counter: ir.Value, span: range) -> Rows | None:
    """Return the rows of an access, if all its other indices are the same in each iteration."""
    is_update = access.name == "stablehlo.dynamic_update_slice"
    part, starts = access.operands[1] if is_update else access.result, list(access.operands)
    moving = [
        (axis, start)
        for axis, start in enumerate(starts[1 + is_update :])
        if walk.block_of(start) == walk.block_of(counter) and hlo.number_in(start) is None
    ]
    if len(moving) != 1 or not span or access.block != walk.block_of(counter):
        return None
    ((axis, start),) = moving
    if not (found := _affine(start, counter, span)) or abs(step := found[0] * span.step) != 1:
        return None
    first = found[0] * span[0] + found[1]
    places, extent = range(first, first + step * len(span), step), hlo.shape(starts[0])[axis]
    fits = hlo.shape(part)[axis] == 1 and all(0 <= x < extent for x in (places[0], places[-1]))
    return Rows(axis, places) if fits else None


def update_of(loop: ir.Operation, position: int) -> ir.Operation | None:
    """Return the dynamic update of a carry that gives its next value, and nothing else."""
    body = walk.body(loop, 1)
    following = walk.ops(body)[-1].operands[position]
    update = walk.definer(following)
    if update is None or update.name != "stablehlo.dynamic_update_slice":
        return None
    is_own = update.operands[0] == body.arguments[position] and len(walk.users(following)) == 1
    return update if is_own and not walk.is_used(walk.body(loop).arguments[position]) else None
