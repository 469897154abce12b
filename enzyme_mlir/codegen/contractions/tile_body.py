"""The body of a contraction on a tile, with each value computed once for all that share it.

                               t[v] = 1.5 * b[v]             for each vector of columns
    c += a * 1.5 * b    =>     c[r, v] += a[r] * t[v]        for each row too

Factors change places only if their product may be reassociated.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from enum import Flag, auto
from functools import reduce

from mlir import ir

from enzyme_mlir.analysis.reductions import is_relaxed
from enzyme_mlir.codegen import simd
from enzyme_mlir.ir import build, walk


class Varies(Flag):
    """Within a tile, what a value depends on."""

    NOT = 0
    BY_COLUMN = auto()
    BY_ROW = auto()
    BY_BOTH = BY_COLUMN | BY_ROW


Source = Callable[[ir.Value, int, int], ir.Value | None]
"""Builds a value of the body for a row and a vector of columns, or leaves it to be computed."""


class TileBody:
    def __init__(self, body: ir.Block, inputs: Mapping[ir.Value, Varies]) -> None:
        *self.ops, end = walk.ops(body)
        self.total, self.result = body.arguments[len(body.arguments) - 1], end.operands[0]
        self._body, self._inputs = body, inputs
        self._varies = {**inputs, self.total: Varies.BY_BOTH}
        for op in self.ops:
            found = reduce(Flag.__or__, map(self.varies, op.operands), Varies.NOT)
            self._varies.update(dict.fromkeys(op.results, found))

    def varies(self, value: ir.Value) -> Varies:
        return self._varies.get(value, Varies.NOT)

    def shared(self, how: Varies) -> list[ir.Value]:
        """Return the values that vary `how`, and go into one that varies by both."""
        users = (op for op in self.ops if self.varies(op.results[0]) == Varies.BY_BOTH)
        used = [*(x for op in users for x in op.operands), self.result]
        return [x for x in dict.fromkeys(used) if self.varies(x) == how]

    def regrouped(self) -> TileBody:
        """Edit each product that may be reassociated, so that factors which vary alike meet."""
        for op in self.ops:
            is_inner = _is_subproduct(op.results[0])
            if _is_product(op) and not is_inner and len(factors := _factors(op)) > 2:
                factors.sort(key=lambda x: self.varies(x).value)
                rows = [x for x in factors if Varies.BY_ROW in self.varies(x)]
                with build.before(op):
                    groups = [_multiply(x, op) for x in (rows, factors[: -len(rows) or None]) if x]
                    self._varies[product := _multiply(groups, op)] = self.varies(op.result)
                op.result.replace_all_uses_with(product)
        self._varies.clear()
        for op in reversed(walk.ops(self._body)[:-1]):
            if not any(map(walk.is_used, op.results)):
                op.erase()
        return TileBody(self._body, self._inputs)

    def evaluator(self, source: Source, length: int) -> Callable[[ir.Value, int, int], ir.Value]:
        """Return what builds a value for a row and a vector of columns, unless it has already."""
        known: dict[tuple[ir.Value, int, int], ir.Value] = {}

        def evaluate(value: ir.Value, row: int, column: int) -> ir.Value:
            varies = self.varies(value)
            at = row * (Varies.BY_ROW in varies), column * (Varies.BY_COLUMN in varies)
            if (value, *at) not in known:
                if walk.block_of(value) != self._body:
                    known[value, *at] = simd.splat(value, length)
                elif (given := source(value, *at)) is not None:
                    known[value, *at] = given
                else:
                    op = value.owner.operation
                    made = simd.widen(op, [evaluate(x, *at) for x in op.operands], length)
                    known.update(zip([(x, *at) for x in op.results], made, strict=True))
            return known[value, *at]

        return evaluate


def _is_product(op: ir.Operation) -> bool:
    return op.name == "arith.mulf" and is_relaxed(op)


def _is_subproduct(value: ir.Value) -> bool:
    op, users = walk.definer(value), walk.users(value)
    is_nested = op is not None and len(users) == 1 and op.block == users[0].block
    return op is not None and is_nested and _is_product(op) and _is_product(users[0])


def _factors(op: ir.Operation) -> list[ir.Value]:
    parts = (_factors(x.owner.operation) if _is_subproduct(x) else [x] for x in op.operands)
    return [factor for part in parts for factor in part]


def _multiply(factors: list[ir.Value], like: ir.Operation) -> ir.Value:
    flags = walk.attributes(like)
    return reduce(lambda a, b: build.value(like.name, [a, b], attributes=flags), factors)
