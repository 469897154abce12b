"""Polynomials over the integers of a program, with what is known of each variable."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from mlir import ir

MIN, MAX = -(1 << 63), (1 << 63) - 1

_MAX_TERMS, _MAX_DEGREE = 16, 4

_SERIAL_NUMBERS = itertools.count()


class Interval(NamedTuple):
    low: int
    high: int

    @staticmethod
    def signed(bits: int) -> Interval:
        return Interval(-(1 << bits - 1), (1 << bits - 1) - 1)

    def times(self, other: Interval) -> Interval:
        corners = [a * b for a in self for b in other]
        return Interval(min(corners), max(corners))

    @property
    def magnitude(self) -> int:
        return max(-self.low, self.high)

    def within(self, limit: int) -> Interval:
        """Move each end that has a magnitude above `limit` to that."""
        return Interval(*(min(max(end, -limit), limit) for end in self))

    def covers(self, other: Interval) -> bool:
        return self.low <= other.low and other.high <= self.high


class Fact(NamedTuple):
    """`claim` is not negative, provided that none of `needs` is."""

    claim: Polynomial
    needs: Sequence[Polynomial] = ()


class Case(NamedTuple):
    """One of the values that a symbol may have, and what holds when it does."""

    value: Polynomial
    facts: Sequence[Fact] = ()


@dataclass(eq=False)
class Symbol:
    """A variable: a value, an extent of a value, or an op that is no sum or product."""

    interval: Interval
    depth: int
    """The number of enclosing scopes in which it may vary. It is invariant in deeper ones."""
    opacity: int
    """The same, leaving out variation that induction variables alone explain."""
    value: ir.Value | None = None
    axis: int | None = None
    """If given, the symbol is that extent of `value`."""
    operation: str = ""
    """An op of `arith` on 64 bits, or a predicate, that computes it from `operands`."""
    operands: Sequence[Polynomial] = ()
    height: int = 0
    """The length of the longest chain of such operations."""
    facts: Sequence[Fact] = ()
    cases: Sequence[Case] = ()
    serial: int = field(default_factory=_SERIAL_NUMBERS.__next__)


Monomial = tuple[Symbol, ...]


def _position(symbol: Symbol) -> tuple[int, int]:
    return symbol.depth, symbol.serial


class Polynomial:
    """A sum of products of symbols. The machine computes it modulo 2^64."""

    __slots__ = ("_hash", "terms")

    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        self.terms = {monomial: factor for monomial, factor in terms.items() if factor}
        self._hash: int | None = None

    @staticmethod
    def of(term: Polynomial | Symbol | int) -> Polynomial:
        if isinstance(term, Polynomial):
            return term
        return Polynomial({(term,): 1} if isinstance(term, Symbol) else {(): term})

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash(frozenset(self.terms.items()))
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polynomial) and self.terms == other.terms

    def __add__(self, other: Polynomial | int) -> Polynomial:
        return self._plus(Polynomial.of(other), 1)

    def _plus(self, other: Polynomial, sign: int) -> Polynomial:
        terms = dict(self.terms)
        for monomial, factor in other.terms.items():
            terms[monomial] = terms.get(monomial, 0) + sign * factor
        return Polynomial(terms)

    def __neg__(self) -> Polynomial:
        return Polynomial({monomial: -factor for monomial, factor in self.terms.items()})

    def __sub__(self, other: Polynomial | int) -> Polynomial:
        return self._plus(Polynomial.of(other), -1)

    def __mul__(self, other: Polynomial | int) -> Polynomial:
        terms: dict[Monomial, int] = {}
        for a, x in self.terms.items():
            for b, y in Polynomial.of(other).terms.items():
                monomial = tuple(sorted(a + b, key=_position))
                terms[monomial] = terms.get(monomial, 0) + x * y
        return Polynomial(terms)

    @property
    def symbols(self) -> list[Symbol]:
        return list(dict.fromkeys(itertools.chain.from_iterable(self.terms)))

    @property
    def constant(self) -> int | None:
        """The number that this is, if it has no symbol."""
        return None if any(self.terms) else self.terms.get((), 0)

    @property
    def symbol(self) -> Symbol | None:
        """The symbol that this is, if it is nothing more."""
        match list(self.terms.items()):
            case [((symbol,), 1)]:
                return symbol
        return None

    @property
    def innermost(self) -> Symbol | None:
        """A symbol on which none of the others depends."""
        return max(self.symbols, key=_position, default=None)

    @property
    def depth(self) -> int:
        return max((symbol.depth for symbol in self.symbols), default=0)

    @property
    def opacity(self) -> int:
        return max((symbol.opacity for symbol in self.symbols), default=0)

    @property
    def is_complicated(self) -> bool:
        """Whether it is better kept as a symbol than reasoned about."""
        return len(self.terms) > _MAX_TERMS or any(len(x) > _MAX_DEGREE for x in self.terms)

    @property
    def offset(self) -> int:
        return self.terms.get((), 0)

    def interval(self, narrowed: Mapping[Symbol, Interval] | None = None) -> Interval:
        """Bound this polynomial by the intervals of its symbols, or by `narrowed` ones."""
        low = high = 0
        for monomial, factor in self.terms.items():
            term = Interval(factor, factor)
            for symbol in monomial:
                term = term.times(narrowed[symbol] if narrowed else symbol.interval)
            low, high = low + term.low, high + term.high
        return Interval(low, high)

    def slope(self, symbol: Symbol) -> Polynomial | None:
        """Return the coefficient of `symbol`, unless there is a higher power of it."""
        held = {monomial: factor for monomial, factor in self.terms.items() if symbol in monomial}
        if any(monomial.count(symbol) > 1 for monomial in held):
            return None
        return Polynomial({tuple(x for x in m if x is not symbol): k for m, k in held.items()})

    def substitute(self, symbol: Symbol, value: Polynomial) -> Polynomial:
        if not any(symbol in monomial for monomial in self.terms):
            return self
        total = ZERO
        for monomial, factor in self.terms.items():
            term = Polynomial({tuple(x for x in monomial if x is not symbol): factor})
            for _ in range(monomial.count(symbol)):
                term *= value
            total += term
        return total


ZERO, ONE = Polynomial.of(0), Polynomial.of(1)


def product(factors: Iterable[Polynomial]) -> Polynomial:
    total = ONE
    for factor in factors:
        total *= factor
    return total


def no_overflow(*values: Polynomial, bits: int = 64) -> list[Polynomial]:
    """Return the needs for each of `values` to be the signed number that the machine holds."""
    limits, needs = Interval.signed(bits), []
    for value in values:
        low, high = value.interval()
        needs += [value - limits.low] * (low < limits.low)
        needs += [-value + limits.high] * (high > limits.high)
    return needs
