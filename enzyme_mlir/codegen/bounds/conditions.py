"""Building the polynomials, formulas and checks that bounds checking has settled on."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from mlir import ir

from enzyme_mlir.analysis.inequalities import Formula, Junction, claims_of
from enzyme_mlir.analysis.polynomial_builder import PolynomialBuilder
from enzyme_mlir.analysis.polynomials import (
    MIN,
    ONE,
    ZERO,
    Interval,
    Polynomial,
    Symbol,
    no_overflow,
)
from enzyme_mlir.analysis.symbolic import Loop, Scope
from enzyme_mlir.ir import build
from enzyme_mlir.ir.loops import keep_rolled, mark_minor

_ROOM = Interval(-(1 << 61), 1 << 61)


class IndexRange(NamedTuple):
    """The indices in rectangular loops: `start`, plus each stride times 0 to its `last`."""

    start: Polynomial
    extent: Polynomial
    steps: tuple[tuple[Polynomial, Polynomial], ...]
    """Each stride, with its `last` as an unsigned number."""
    conditions: tuple[Polynomial, ...]
    """All of these hold if there is any access."""


class Emitter(PolynomialBuilder):
    """Also builds the tests of formulas and ranges, and dry runs."""

    def __init__(self, known: dict[Polynomial, ir.Value] | None = None) -> None:
        super().__init__(known)
        self._tests: dict[Formula, ir.Value] = {}

    def formula(self, formula: Formula) -> ir.Value:
        """Build a test that implies `formula`, and fails where a sum in it could overflow."""
        if formula not in self._tests:
            narrowed = _narrowed(claims_of(formula))
            tests = [self._test(formula, narrowed)]
            for symbol, (low, high) in narrowed.items():
                if symbol.interval != (low, high):
                    shifted = self.number(Polynomial.of(symbol) - low)
                    tests.append(build.cmpi("ule", shifted, high - low))
            self._tests[formula] = build.all_of(tests)
        return self._tests[formula]

    def _test(self, formula: Formula, narrowed: Mapping[Symbol, Interval]) -> ir.Value:
        if isinstance(formula, Junction):
            parts = (self._test(part, narrowed) for part in formula.parts)
            return build.all_of(parts) if formula.needs_all else build.any_of(parts)
        if isinstance(formula, bool):
            return build.truth(formula)
        if formula.interval(narrowed).low >= 0:
            return build.truth(True)
        varying = formula - formula.offset
        if not _ROOM.covers(varying.interval(narrowed)) or formula.offset < _ROOM.low:
            return build.truth(False)
        return build.cmpi("sge", self.number(varying), -formula.offset)

    def is_within(self, range_: IndexRange) -> ir.Value:
        """Build whether a range stays in bounds, exactly."""
        fits = build.all_of(self._at_corners(range_) or self._step_by_step(range_))
        if not range_.conditions:
            return fits
        is_reached = build.all_of(map(self.condition, range_.conditions))
        return build.arith("ori", fits, build.arith("xori", is_reached, 1))

    def _at_corners(self, range_: IndexRange) -> list[ir.Value]:
        """Test the least and the greatest index, if they are known not to overflow."""
        least = most = range_.start
        for stride, last in range_.steps:
            if stride.constant is None or no_overflow(last):
                return []
            least += last * min(stride.constant, 0)
            most += last * max(stride.constant, 0)
        if no_overflow(least, most) and range_.steps:
            return []
        ends = [most] if least.interval().low >= 0 else dict.fromkeys([least, most])
        return [build.cmpi("ult", self.number(end), self.number(range_.extent)) for end in ends]

    def _step_by_step(self, range_: IndexRange) -> list[ir.Value]:
        """Test each step against the room that is left above and below, which cannot overflow."""
        start = self.number(range_.start)
        tests = [build.cmpi("ult", start, self.number(range_.extent))]
        rooms = {True: self.number(range_.extent - 1 - range_.start), False: start}
        for stride, last in range_.steps:
            for is_up, size in self._directions(stride):
                most = rooms[is_up]
                if size is not None:
                    most = build.arith("divui", most, build.arith("maxui", size, 1))
                test = build.cmpi("ule", count := self.number(last), most)
                if size is not None and stride.constant is None:
                    test = build.arith("ori", test, build.cmpi("eq", size, 0))
                tests.append(test)
                taken = count if size is None else build.arith("muli", count, size)
                rooms[is_up] = build.arith("subi", rooms[is_up], taken)
        return tests

    def _directions(self, stride: Polynomial) -> list[tuple[bool, ir.Value | None]]:
        """Return how far one step moves up and down, leaving out zeros and with None for 1."""
        low, high = stride.interval()
        if Interval(0, -MIN - 1).covers(Interval(low, high)) or MIN < low <= high <= 0:
            size = stride if low >= 0 else -stride
            return [(low >= 0, None if size == ONE else self.number(size))]
        signed, zero = self.number(stride), self.number(ZERO)
        down = build.arith("subi", zero, build.arith("minsi", signed, zero))
        return [(True, build.arith("maxsi", signed, zero)), (False, down)]

    def dry_run(
        self, scopes: Sequence[Scope], used: set[Symbol], body: Callable[[Emitter], None]
    ) -> None:
        """Build these loops and branches around `body`. A loop that is not `used` runs once."""
        if not scopes:
            return body(self)
        scope, inner = scopes[0], self.inner()

        def inside(iv: ir.Value | None = None, _: object = ()) -> list[ir.Value]:
            if isinstance(scope, Loop) and iv is not None:
                inner.learn(Polynomial.of(scope.iv), iv)
            inner.dry_run(scopes[1:], used, body)
            return []

        if isinstance(scope, Loop) and scope.iv in used:
            lower, upper, step = map(self.number, (scope.lower, scope.upper, scope.step))
            step = step if scope.step.constant else build.arith("maxsi", step, 1)
            inner = self.inner()
            keep_rolled(loop := build.for_loop(lower, upper, [], inside, step))
            mark_minor(loop)
        else:
            assert scope.condition is not None
            build.if_else(self.condition(scope.condition), inside)


def _narrowed(values: Sequence[Polynomial]) -> dict[Symbol, Interval]:
    """Return an interval for each symbol, within which each term keeps to its share of `_ROOM`."""
    narrowed = {symbol: symbol.interval for value in values for symbol in value.symbols}
    for value in values:
        for monomial, factor in value.terms.items():
            bits = max((_ROOM.high // len(value.terms) // abs(factor)).bit_length() - 1, 0)
            if Polynomial({monomial: 1}).interval(narrowed).magnitude > 1 << bits:
                for symbol in monomial:
                    narrowed[symbol] = narrowed[symbol].within(1 << bits // len(monomial))
    return narrowed
