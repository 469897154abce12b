"""Integer operations other than sums and products, as symbols with the facts that bound them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import add, mul, sub

from enzyme_mlir.analysis.polynomials import (
    MAX,
    MIN,
    ONE,
    ZERO,
    Case,
    Fact,
    Interval,
    Polynomial,
    Symbol,
    no_overflow,
)

_OPPOSITES = {"eq": "ne", "slt": "sge", "sle": "sgt", "ult": "uge", "ule": "ugt"}
_OPPOSITES |= {b: a for a, b in _OPPOSITES.items()}
PREDICATES = frozenset(_OPPOSITES)
DIVISIONS = frozenset("divsi divui floordivsi ceildivsi ceildivui remsi remui".split())

_POLYNOMIAL: dict[str, Callable[..., Polynomial]] = {"addi": add, "subi": sub, "muli": mul}
_ANY, _BIT = Interval(MIN, MAX), Interval(0, 1)


class Operations:
    """Makes one symbol for each operation on the same operands."""

    def __init__(self) -> None:
        self._made: dict[tuple[object, ...], Polynomial] = {}

    @staticmethod
    def interval(value: Polynomial) -> Interval:
        """Bound the signed number that the machine holds for `value`."""
        return exact if _ANY.covers(exact := value.interval()) else _ANY

    def apply(self, operation: str, *operands: Polynomial) -> Polynomial:
        """Return an op of `arith` on 64 bits, a predicate, or "and", "or" or "not"."""
        if operation in _POLYNOMIAL:
            return _POLYNOMIAL[operation](*operands)
        if (key := (operation, *operands)) not in self._made:
            self._made[key] = _fold(operation, operands) or _define(operation, operands)
        return self._made[key]

    def truncate(self, value: Polynomial, bits: int) -> Polynomial:
        """Return the low `bits` of `value` as a signed number."""
        # The low bits of a sum or product depend only on those of its operands.
        whole = value
        for symbol in value.symbols:
            if symbol.operation == "truncate" and symbol.operands[1].terms[()] >= bits:
                whole = whole.substitute(symbol, symbol.operands[0])
        is_kept = whole.is_complicated or not no_overflow(value, bits=bits)
        return self.apply("truncate", value if is_kept else whole, Polynomial.of(bits))


def facts_of(condition: Polynomial, holds: bool = True) -> list[Fact]:
    """Return what follows from the outcome of a condition."""
    if (test := condition.symbol) is None:
        return []
    if test.operation == "not":
        return facts_of(test.operands[0], not holds)
    if test.operation == ("and" if holds else "or"):
        return [fact for part in test.operands for fact in facts_of(part, holds)]
    if test.operation not in PREDICATES:
        return []
    (a, b), predicate = test.operands, test.operation if holds else _OPPOSITES[test.operation]
    facts = _comparison(predicate, a, b)
    return [*facts, *filter(None, map(_untruncated, facts))]


def _untruncated(fact: Fact) -> Fact | None:
    """Restate a fact about a narrow integer for the sums that `truncate` has merged it into."""
    symbol = fact.claim.innermost
    if symbol is None or symbol.operation != "truncate":
        return None
    value, bits = symbol.operands
    needs = [*fact.needs, *no_overflow(value, bits=bits.terms[()])]
    return Fact(fact.claim.substitute(symbol, value), needs)


def _comparison(predicate: str, a: Polynomial, b: Polynomial) -> list[Fact]:
    needs = no_overflow(a, b)
    if predicate == "eq":
        return [Fact(a - b, needs), Fact(b - a, needs)]
    if predicate == "ne":
        return [Fact(gap - 1, [*needs, gap]) for gap in (a - b, b - a)]
    less, more = (a, b) if predicate[1] == "l" else (b, a)
    gap = more - less - (predicate[2] == "t")
    if predicate[0] == "s":
        return [Fact(gap, needs)]
    return [Fact(gap, [*needs, more]), Fact(less, [*needs, more])]


def _fold(operation: str, operands: Sequence[Polynomial]) -> Polynomial | None:
    """Return the result where it is a number or an operand."""
    first, last = operands[0], operands[-1]
    if operation == "select":
        return None if first.constant is None else operands[1 if first.constant else 2]
    if operation == "not":
        return None if first.constant is None else ONE - first
    if operation in ("and", "or"):
        neutral = ONE if operation == "and" else ZERO
        if ONE - neutral in operands:
            return ONE - neutral
        return last if first == neutral else first if last in (neutral, first) else None
    if operation == "truncate":
        return None if no_overflow(first, bits=last.terms[()]) else first
    if operation in DIVISIONS:
        return (ZERO if "rem" in operation else first) if last == ONE else None
    return _compare(operation, first, last) if operation in PREDICATES else None


def _compare(predicate: str, a: Polynomial, b: Polynomial) -> Polynomial | None:
    least = 0 if predicate[0] == "u" else MIN
    if not all(Interval(least, MAX).covers(x.interval()) for x in (a, b)):
        return None
    low, high = (a - b).interval()
    signs = {"l": low < 0, "e": low <= 0 <= high, "g": high > 0}
    wanted = {"eq": "e", "ne": "lg"}.get(predicate, predicate[1:])
    outcomes = {sign in wanted for sign, is_possible in signs.items() if is_possible}
    return Polynomial.of(int(outcomes.pop())) if len(outcomes) == 1 else None


def _define(operation: str, operands: Sequence[Polynomial]) -> Polynomial:
    held = [symbol for operand in operands for symbol in operand.symbols]
    symbol = Symbol(
        _BIT if operation in (*PREDICATES, "and", "or", "not") else _ANY,
        max((x.depth for x in held), default=0),
        max((x.opacity for x in held), default=0),
        operation=operation,
        operands=operands,
        height=1 + max((x.height for x in held), default=0),
    )
    if describe := _DESCRIPTIONS.get(operation):
        describe(symbol, *operands)
    low, high = symbol.interval
    return Polynomial.of(low if low == high else symbol)


def _select(symbol: Symbol, condition: Polynomial, a: Polynomial, b: Polynomial) -> None:
    ends = [*Operations.interval(a), *Operations.interval(b)]
    symbol.interval = Interval(min(ends), max(ends))
    symbol.cases = [Case(a, facts_of(condition)), Case(b, facts_of(condition, False))]


def _truncate(symbol: Symbol, value: Polynomial, bits: Polynomial) -> None:
    own, needs = Polynomial.of(symbol), no_overflow(value, bits=bits.terms[()])
    symbol.interval = Interval.signed(bits.terms[()])
    symbol.facts = [Fact(own - value, needs), Fact(value - own, needs)]


def _extreme(symbol: Symbol, a: Polynomial, b: Polynomial) -> None:
    own, needs = Polynomial.of(symbol), no_overflow(a, b)
    choose, is_signed = min if "min" in symbol.operation else max, "si" in symbol.operation
    intervals = [Operations.interval(a), Operations.interval(b)]
    natural = [x for x in intervals if x.low >= 0]
    symbol.cases = [Case(a), Case(b)]
    if is_signed or len(natural) == 2:
        symbol.interval = Interval(*map(choose, *intervals))
    elif natural and choose is min:
        symbol.interval = Interval(0, natural[0].high)
    if choose is max:
        symbol.facts = [Fact(own - x, needs if is_signed else [*needs, a, b]) for x in (a, b)]
    elif is_signed:
        symbol.facts = [Fact(x - own, needs) for x in (a, b)]
    else:
        symbol.facts = _at_most(own, a, b)


def _at_most(own: Polynomial, *limits: Polynomial) -> list[Fact]:
    """Return the facts of a number that, as unsigned, is no more than any of `limits`."""
    return [Fact(claim, [*no_overflow(x), x]) for x in limits for claim in (own, x - own)]


def _mask(symbol: Symbol, a: Polynomial, b: Polynomial) -> None:
    if highs := [high for low, high in map(Operations.interval, (a, b)) if low >= 0]:
        symbol.interval = Interval(0, min(highs))
    symbol.facts = _at_most(Polynomial.of(symbol), a, b)


def _remainder(symbol: Symbol, dividend: Polynomial, divisor: Polynomial) -> None:
    own, is_signed = Polynomial.of(symbol), symbol.operation == "remsi"
    x, d = Operations.interval(dividend), Operations.interval(divisor)
    if d.low >= 0:
        most = max(d.high - 1, 0)
        symbol.interval = Interval(-most if is_signed and x.low < 0 else 0, most)
    if x.low == x.high >= 0 and d.low == d.high > 0:
        symbol.interval = Interval(x.low % d.low, x.low % d.low)
    needs = [*no_overflow(divisor), divisor - 1]
    least = Fact(own + divisor - 1 if is_signed else own, needs)
    symbol.facts = [Fact(divisor - 1 - own, needs), least, *_at_most(own, dividend)]


def _quotient(symbol: Symbol, dividend: Polynomial, divisor: Polynomial) -> None:
    rounds_up = symbol.operation.startswith("ceil")
    takes_any_sign = symbol.operation in ("floordivsi", "ceildivsi")
    x, d = Operations.interval(dividend), Operations.interval(divisor)
    if d.low >= 0 and (takes_any_sign or x.low >= 0):
        ends = [-(-a // b) if rounds_up else a // b for a in x for b in (max(n, 1) for n in d)]
        symbol.interval = Interval(min(ends), max(ends))
    needs = [*no_overflow(dividend, divisor), divisor - 1, *[dividend] * (not takes_any_sign)]
    rest = (dividend - Polynomial.of(symbol) * divisor) * (-1 if rounds_up else 1)
    symbol.facts = [Fact(rest, needs), Fact(divisor - 1 - rest, needs)]


_DESCRIPTIONS: dict[str, Callable[..., None]] = {
    "select": _select,
    "truncate": _truncate,
    "andi": _mask,
    **dict.fromkeys(("minsi", "minui", "maxsi", "maxui"), _extreme),
    **{name: _remainder if "rem" in name else _quotient for name in DIVISIONS},
}
