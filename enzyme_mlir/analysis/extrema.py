"""The greatest value that an index or a trip count takes in a loop nest, and where it can be built.

for i = 0 .. n, for j = i + 1 .. min(n, i + 8):       j - i  <=  min(n, 8) - 1
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import count

from mlir import ir

from enzyme_mlir.analysis.calls import post_order
from enzyme_mlir.analysis.dependences.model import WRAPPED, Model, Scope
from enzyme_mlir.analysis.indices import is_inside
from enzyme_mlir.analysis.polynomial_builder import PolynomialBuilder
from enzyme_mlir.analysis.polynomials import ZERO, Polynomial, Symbol
from enzyme_mlir.ir import build, types, walk

_MAX_STEPS = 64
"""The most symbols that one question may eliminate."""
_MAX_JITTER = 16
"""A symbol that is never larger, as `i % 2`, may be taken at either end of its range."""


def greatest(model: Model, value: Polynomial, scope: Scope, depth: int) -> Polynomial | None:
    """Bound `value` wherever `scope` runs, in symbols that vary in at most `depth` scopes.

    The others must be induction variables, minima, maxima and quotients of those, or small.
    """
    spans = {span.value.symbol: span for outer in scope.outwards() for span in outer.spans}
    steps = count()

    def bound(value: Polynomial) -> Polynomial | None:
        if (symbol := value.innermost) is None or symbol.depth <= depth:
            return value
        slope = value.slope(symbol)
        if slope is None or slope.constant is None or next(steps) >= _MAX_STEPS:
            return None
        sign, operands = 1 if slope.constant > 0 else -1, list(map(model.exact, symbol.operands))
        if (span := spans.get(symbol)) is not None:
            return bound(value.substitute(symbol, span.upper - 1 if sign > 0 else span.lower))
        if symbol.operation in ("minsi", "maxsi"):
            moving, limit = sorted(operands, key=lambda x: -x.depth)
            if (a := bound(value.substitute(symbol, moving))) is None:
                return None
            if limit.depth <= depth and abs(slope.constant) == 1 and _may_be_huge(limit):
                # The greatest integer may stand for no limit, so nothing is added to it.
                rest = bound(value.substitute(symbol, ZERO))
                return (
                    rest and rest + model.apply(symbol.operation, (a - rest) * sign, limit) * sign
                )
            b = bound(value.substitute(symbol, limit))
            is_least = (symbol.operation == "minsi") == (sign > 0)
            return b and model.apply("minsi" if is_least else "maxsi", a, b)
        if _is_monotonic(symbol) and (dividend := bound(operands[0] * sign)):
            name = symbol.operation.replace("ui", "si")
            return bound(value.substitute(symbol, model.apply(name, dividend * sign, operands[1])))
        if symbol.interval.magnitude <= _MAX_JITTER:
            return bound(value.substitute(symbol, Polynomial.of(symbol.interval[sign > 0])))
        return None

    return bound(value)


def least(model: Model, value: Polynomial, scope: Scope, depth: int) -> Polynomial | None:
    found = greatest(model, -value, scope, depth)
    return found and -found


def _may_be_huge(value: Polynomial) -> bool:
    return value.interval().magnitude >= 1 << 62


def _is_monotonic(symbol: Symbol) -> bool:
    """Whether this is a quotient that never falls as its dividend grows."""
    if "div" not in symbol.operation or (symbol.operands[1].constant or 0) <= 0:
        return False
    return "si" in symbol.operation or symbol.operands[0].interval().low >= 0


def symbols_in(*values: Polynomial) -> list[Symbol]:
    """Return the symbols of `values`, and all those that they are computed from."""
    own = [symbol for value in values for symbol in value.symbols]
    return post_order(own, lambda symbol: [x for each in symbol.operands for x in each.symbols])


def can_build(value: Polynomial, loop: ir.Operation) -> bool:
    """Whether `value` takes nothing but induction variables from `loop` and the ops after it."""

    def is_late(leaf: ir.Value) -> bool:
        op = walk.definer(leaf)
        is_after = op is not None and op.block == loop.block and not op.is_before_in_block(loop)
        return is_after or is_inside(leaf, loop)

    return not any(
        x.operation == WRAPPED or (x.value and is_late(x.value)) for x in symbols_in(value)
    )


def builder_for(model: Model, block: ir.Block, values: Sequence[Polynomial]) -> PolynomialBuilder:
    """Return what can build `values` here, in `block`."""
    builder, symbols = PolynomialBuilder(), symbols_in(*values)
    for scope in model.scope(block).outwards():
        for iv, known in scope.ivs.items():
            if known.symbol in symbols:
                builder.learn(known, build.cast_integer(iv, types.index()))
    for symbol in symbols:
        # A reverse sweep can then have an extent without its buffer.
        if symbol.value is not None and symbol.axis is not None:
            with build.after_definition(symbol.value):
                builder.number(Polynomial.of(symbol))
    return builder
