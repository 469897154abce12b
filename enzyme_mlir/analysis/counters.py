"""The counter of a `stablehlo.while`."""

from __future__ import annotations

from typing import NamedTuple

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.rows import affine, numbers_of_type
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
        return found if is_reached and last in numbers_of_type(self.first) else None


def _step(loop: ir.Operation, position: int) -> int | None:
    """Return the constant that each iteration adds to a carry that is one integer."""
    body = walk.body(loop, 1)
    carry, following = body.arguments[position], walk.ops(body)[-1].operands[position]
    if not _is_integer(carry) or (found := affine(following, carry)) is None:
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
        if carry in tested and (step := _step(loop, position := tested.index(carry))):
            if limit in tested and yields[at := tested.index(limit)] == body.arguments[at]:
                limit = loop.operands[at]
            if walk.block_of(limit) != test or hlo.number_in(limit) is not None:
                return Counter(position, step, how, loop.operands[position], limit)
    return None


def _is_integer(value: ir.Value) -> bool:
    element = hlo.element_type(value)
    return isinstance(element, ir.IntegerType) and element.width > 1 and not hlo.rank(value)
