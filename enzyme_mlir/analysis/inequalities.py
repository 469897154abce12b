"""Proving that a polynomial is not negative, by Fourier-Motzkin elimination of its symbols.

To show `n - 1 - j >= 0`, eliminate `j` with the fact `i - 1 - j >= 0`, and then `i` with
`m - 1 - i >= 0`. What is left, `n - m + 1 >= 0`, suffices, and can be tested before both loops.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from enzyme_mlir.analysis.polynomials import Fact, Polynomial, Symbol, no_overflow

_STEPS = 200
"""The most symbols that one question may eliminate."""


class Junction(NamedTuple):
    needs_all: bool
    parts: tuple[Formula, ...]


Formula: TypeAlias = "bool | Polynomial | Junction"
"""A polynomial stands for the claim that it is not negative."""


def join(needs_all: bool, parts: Iterable[Formula]) -> Formula:
    """Return the conjunction or the disjunction, looking at no more parts than it takes."""
    kept: dict[Formula, list[Formula]] = {}
    for part in parts:
        if isinstance(part, bool):
            if part != needs_all:
                return part
            continue
        is_alike = isinstance(part, Junction) and part.needs_all == needs_all
        for new in part.parts if isinstance(part, Junction) and is_alike else [part]:
            rivals = kept.setdefault(_without_offsets(new), [])
            if not any(_supersedes(old, new, needs_all) for old in rivals):
                rivals[:] = [*(old for old in rivals if not _supersedes(new, old, needs_all)), new]
    found = tuple(part for rivals in kept.values() for part in rivals)
    return Junction(needs_all, found) if len(found) > 1 else next(iter(found), needs_all)


def claims_of(formula: Formula) -> list[Polynomial]:
    if isinstance(formula, Junction):
        return [claim for part in formula.parts for claim in claims_of(part)]
    return [] if isinstance(formula, bool) else [formula]


def _without_offsets(formula: Formula) -> Formula:
    if isinstance(formula, Junction):
        return Junction(formula.needs_all, tuple(map(_without_offsets, formula.parts)))
    return formula if isinstance(formula, bool) else formula - formula.offset


def _supersedes(a: Formula, b: Formula, needs_all: bool) -> bool:
    """Of two formulas that differ only in offsets, whether a junction with `a` needs no `b`."""
    pairs = zip(claims_of(a), claims_of(b), strict=True)
    return all(x.offset <= y.offset if needs_all else x.offset >= y.offset for x, y in pairs)


def proves(claims: Sequence[Polynomial], facts: Sequence[Fact]) -> bool:
    return sufficient(claims, facts, -1) is True


def sufficient(claims: Sequence[Polynomial], facts: Sequence[Fact], depth: int) -> Formula:
    """Return a formula that implies `claims`, in symbols that vary in at most `depth` scopes."""
    return _Elimination(depth).all(claims, facts)


def _sign(coefficient: Polynomial) -> int:
    """Return the sign that a coefficient has, or most likely has."""
    low, high = coefficient.interval()
    if low >= 0 or high <= 0:
        return 1 if high > 0 else -1
    return 1 if coefficient.terms[max(coefficient.terms, key=len)] > 0 else -1


class _Elimination:
    def __init__(self, depth: int) -> None:
        self._depth, self._steps = depth, _STEPS
        self._reduced: dict[tuple[object, ...], Formula] = {}

    def all(self, claims: Iterable[Polynomial], facts: Sequence[Fact]) -> Formula:
        return join(True, (self._reduce(claim, facts) for claim in claims))

    def _reduce(self, claim: Polynomial, facts: Sequence[Fact]) -> Formula:
        (low, high), symbol = claim.interval(), claim.innermost
        if symbol is None or low >= 0 or high < 0:
            return low >= 0
        if (key := (claim, *map(id, facts))) not in self._reduced:
            self._reduced[key] = self._without(symbol, claim, facts)
        return self._reduced[key]

    def _without(self, symbol: Symbol, claim: Polynomial, facts: Sequence[Fact]) -> Formula:
        if symbol.depth <= self._depth:
            return proves([claim], facts) or claim
        self._steps -= 1
        return self._steps > 0 and join(False, self._ways(claim, symbol, facts))

    def _ways(self, claim: Polynomial, symbol: Symbol, facts: Sequence[Fact]) -> Iterator[Formula]:
        """Yield a sufficient formula for each way to get rid of `symbol`."""
        if (slope := claim.slope(symbol)) is not None:
            known = [fact for fact in facts if fact.claim.innermost is symbol]
            for fact in (*reversed(known), *symbol.facts, *self._interval(symbol)):
                if (needs := _eliminate(claim, slope, symbol, fact)) is not None:
                    # A fact may not help to establish itself.
                    yield self.all(needs, [other for other in facts if other is not fact])
        if symbol.cases:
            each = (
                self.all(
                    [claim.substitute(symbol, case.value), *no_overflow(case.value)],
                    [*facts, *case.facts],
                )
                for case in symbol.cases
            )
            yield join(True, each)

    def _interval(self, symbol: Symbol) -> list[Fact]:
        """The interval of a symbol that has better bounds would only lengthen a run-time test."""
        own, (low, high) = Polynomial.of(symbol), symbol.interval
        is_idle = self._depth >= 0 and (symbol.facts or symbol.cases or high - low >= 1 << 31)
        return [] if is_idle else [Fact(own - low), Fact(-own + high)]


def _eliminate(
    claim: Polynomial, slope: Polynomial, symbol: Symbol, fact: Fact
) -> list[Polynomial] | None:
    """Return claims that, with `fact`, imply `claim`. The first is without `symbol`."""
    sign, other = _sign(slope), fact.claim.slope(symbol)
    if other is None or not other.terms or _sign(other) != sign:
        return None
    if other == slope:
        return [claim - fact.claim, *fact.needs]
    ours, theirs = slope * sign, other * sign
    return [theirs * (claim + 1) - 1 - ours * fact.claim, ours, theirs - 1, *fact.needs]
