"""Building the polynomials, formulas and checks that bounds checking has settled on."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import NamedTuple

from mlir import ir

from enzyme_mlir.analysis.inequalities import Formula, Junction, claims_of
from enzyme_mlir.analysis.operations import DIVISIONS, PREDICATES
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
from enzyme_mlir.ir import build, rewrite, types

_ROOM = Interval(-(1 << 61), 1 << 61)


class IndexRange(NamedTuple):
    """The indices in rectangular loops: `start`, plus each stride times 0 to its `last`."""

    start: Polynomial
    extent: Polynomial
    steps: tuple[tuple[Polynomial, Polynomial], ...]
    """Each stride, with its `last` as an unsigned number."""
    conditions: tuple[Polynomial, ...]
    """All of these hold if there is any access."""


class Emitter:
    """Builds each polynomial once, for a run of insertion points that follow one another."""

    def __init__(self, known: dict[Polynomial, ir.Value] | None = None) -> None:
        self._known = dict(known or {})
        self._tests: dict[Formula, ir.Value] = {}

    def inner(self) -> Emitter:
        """Return one for a region that is built here."""
        return Emitter(self._known)

    def learn(self, value: Polynomial, built: ir.Value) -> None:
        self._known.setdefault(value, built)

    def number(self, value: Polynomial) -> ir.Value:
        """Build `value` as an index, or as an `i1` if it is a condition."""
        if value not in self._known:
            symbol = value.symbol
            self._known[value] = self._sum(value) if symbol is None else self._symbol(symbol)
        return self._known[value]

    def condition(self, test: Polynomial) -> ir.Value:
        return self.number(test) if test.constant is None else build.truth(bool(test.constant))

    def _sum(self, value: Polynomial) -> ir.Value:
        """Add the last term to the others, so that sums which start alike share that start."""
        if (constant := value.constant) is not None:
            return build.index((constant - MIN) % (1 << 64) + MIN)
        monomial, factor = max(reversed(value.terms.items()), key=lambda x: (not x[0], x[1] < 0))
        if (term := Polynomial({monomial: factor})) != value:
            name, last = ("subi", -term) if factor < 0 else ("addi", term)
            return build.arith(name, self.number(value - term), self.number(last))
        parts = monomial if factor == 1 else (Polynomial({monomial: 1}), Polynomial.of(factor))
        return reduce(partial(build.arith, "muli"), (self.number(Polynomial.of(x)) for x in parts))

    def _symbol(self, symbol: Symbol) -> ir.Value:
        name, operands = symbol.operation, symbol.operands
        if (value := symbol.value) is not None:
            if symbol.axis is not None:
                name = "memref.dim" if types.is_handle(value.type) else "tensor.dim"
                return build.value(name, [value, build.index(symbol.axis)], types.index())
            is_condition = value.type == types.integer(1)
            return value if is_condition else build.cast_integer(value, types.index())
        if name == "not":
            return build.arith("xori", self.condition(operands[0]), 1)
        if name in ("and", "or"):
            return build.arith(f"{name}i", *map(self.condition, operands))
        if name == "select":
            return build.select(self.condition(operands[0]), *map(self.number, operands[1:]))
        if name == "truncate":
            shift = 64 - operands[1].terms[()]
            return build.arith("shrsi", build.arith("shli", self.number(operands[0]), shift), shift)
        a, b = map(self.number, operands)
        if name in PREDICATES:
            return build.cmpi(name, a, b)
        if name in DIVISIONS and (operands[1].constant or 0) <= 0:
            # This may run where the program's own division does not.
            faults = build.cmpi("eq", b, 0)
            if "ui" not in name:
                overflows = build.all_of([build.cmpi("eq", a, MIN), build.cmpi("eq", b, -1)])
                faults = build.arith("ori", faults, overflows)
            b = build.select(faults, build.index(1), b)
        return build.arith(name, a, b)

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
            rewrite.keep_rolled(build.for_loop(lower, upper, [], inside, step))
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
