"""Executions of ops as integer sets, and the two things that isl is asked about them.

A symbol is a variable, and so is a product of symbols. Where Presburger arithmetic cannot define
one, it is left free, which can only add points to a set.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from itertools import combinations, islice
from typing import NamedTuple

from enzyme_mlir.analysis.dependences.affine_sets import Affine, Constraint, convex_set
from enzyme_mlir.analysis.dependences.model import RANGING, Access, Model, Scope
from enzyme_mlir.analysis.operations import DIVISIONS, PREDICATES
from enzyme_mlir.analysis.polynomials import MAX, Monomial, Polynomial, Symbol

MAX_OPERATIONS = 100_000
"""The pivots and allocations that isl may spend on one question."""
_MAX_VARIABLES = 64
_MAX_SCOPES = 12
_MAX_CONNECTIVES = 4
"""How deep the ands and ors of a condition are followed."""
_MAX_BOUND = 1 << 31
"""A symbol's own bound is left out if it is larger: it tells little, and needs long arithmetic."""
_RELATIONS: dict[str, Callable[[Affine, Affine], Constraint]] = {
    "eq": Affine.equals,
    "lt": Affine.__lt__,
    "le": Affine.__le__,
    "gt": Affine.__gt__,
    "ge": Affine.__ge__,
}
_NEGATIONS = {"eq": "ne", "ne": "eq", "lt": "ge", "le": "gt", "gt": "le", "ge": "lt"}


class Junction(NamedTuple):
    is_union: bool
    parts: tuple[Formula, ...]


Formula = Constraint | Junction


def every(*parts: Formula) -> Formula:
    return Junction(False, parts)


def either(*parts: Formula) -> Formula:
    return Junction(True, parts)


class Execution:
    """The variables of one execution of an op, and the constraints on them.

    A second execution shares with the `first` the symbols that vary in at most `level` scopes.
    """

    def __init__(self, model: Model, first: Execution | None = None, level: int = -1) -> None:
        self._model, self._first, self._level = model, first, level
        self.names: list[str] = []
        self._variables: dict[Monomial, Affine] = {}
        self.constraints: list[Formula] = []
        self.is_exact = True
        """Whether each point of the set really is an execution."""

    def perform(self, access: Access) -> None:
        """Say that this is an execution of `access`."""
        scopes = (scope for scope in access.scope.outwards() if scope.depth > max(self._level, 0))
        for scope in islice(scopes, _MAX_SCOPES):
            self._enter(scope)
        self.is_exact &= access.is_certain and next(scopes, None) is None
        self.stay_within(access.bounds)

    def stay_within(self, bounds: Iterable[tuple[Polynomial, Polynomial]]) -> None:
        self.constraints += [_between(0, self.term(x), self.term(end)) for x, end in bounds]

    def meet(
        self,
        ours: Sequence[Polynomial],
        theirs: Sequence[Polynomial],
        loop: Scope | None,
        later: bool | None,
    ) -> None:
        """Say that this and the first execution have equal subscripts.

        Given the `loop` just inside the level, this is in a `later` iteration of it, an earlier
        one, or for None in either.
        """
        assert self._first is not None
        pairs = zip(map(self.term, ours), map(self._first.term, theirs), strict=True)
        self.constraints += [a.equals(b) for a, b in pairs]
        if loop is not None and loop.ivs:
            step, later = (self.term(loop.spans[0].step), later) if loop.is_ordered else (1, None)
            cases = []
            for iv in loop.ivs.values():
                a, b = self._first.term(iv), self.term(iv)
                cases += [every(a < b, a + step <= b)] * (later is not False)
                cases += [every(b < a, b + step <= a)] * (later is not True)
            self.constraints.append(either(*cases))

    def term(self, value: Polynomial) -> Affine:
        return Affine.sum(self._variable(x) * k if x else k for x, k in value.terms.items())

    def products(self) -> Iterable[tuple[Affine, list[Affine]]]:
        """Yield the variable of each product, with those of its factors."""
        for monomial, variable in list(self._variables.items()):
            if len(monomial) == 2:
                yield variable, [self._variable((x,)) for x in monomial]

    def _enter(self, scope: Scope) -> None:
        self.is_exact &= bool(scope.guard or scope.spans)
        if scope.guard is not None:
            self.constraints.append(self._holds(*scope.guard))
        for span in scope.spans:
            iv, lower, upper = map(self.term, span[:3])
            self.constraints.append(_between(lower, iv, upper))
            if (step := span.step.constant or 0) > 1:
                self.constraints.append(iv.equals(lower + self._fresh() * step))
            self.is_exact &= step > 0

    def _fresh(self) -> Affine:
        self.names.append(f"{'ab'[bool(self._first)]}{len(self.names)}")
        return Affine.of(self.names[-1])

    def _variable(self, monomial: Monomial) -> Affine:
        if self._first is not None and all(x.depth <= self._level for x in monomial):
            return self._first._variable(monomial)
        if monomial not in self._variables:
            own = self._variables[monomial] = self._fresh()
            low, high = Polynomial({monomial: 1}).interval()
            self.constraints += [own >= low] if abs(low) <= _MAX_BOUND else []
            self.constraints += [own <= high] if abs(high) <= _MAX_BOUND else []
            is_wanted = len(monomial) == 1 and len(self.names) <= _MAX_VARIABLES
            definition = self._definition(own, monomial[0]) if is_wanted else None
            self.is_exact &= definition is not None
            self.constraints += [definition] if definition else []
        return self._variables[monomial]

    def _holds(self, condition: Polynomial, truth: bool, depth: int = _MAX_CONNECTIVES) -> Formula:
        test = condition.symbol
        if test is not None and test.operation == "not":
            return self._holds(test.operands[0], not truth, depth)
        if test is not None and test.operation in ("and", "or") and depth:
            parts = (self._holds(x, truth, depth - 1) for x in test.operands)
            return Junction((test.operation == "or") == truth, tuple(parts))
        if test is None or test.operation not in PREDICATES:
            return self.term(condition).equals(int(truth))
        relation = test.operation[-2:]
        relation = relation if truth else _NEGATIONS[relation]
        return self._compare(relation, test.operation[0] == "u", *test.operands)

    def _compare(self, relation: str, is_unsigned: bool, x: Polynomial, y: Polynomial) -> Formula:
        x, y = self._model.exact(x), self._model.exact(y)
        a, b = self.term(x), self.term(y)
        if relation == "ne":
            return either(a < b, a > b)
        signed = _RELATIONS[relation](a, b)
        if not is_unsigned or min(x.interval().low, y.interval().low) >= 0:
            return signed
        less, more = (a, b) if relation in ("lt", "le") else (b, a)
        return either(every(signed, less >= 0), every(signed, more < 0), every(more < 0, less >= 0))

    def _definition(self, own: Affine, symbol: Symbol) -> Formula | None:
        name, operands = symbol.operation, list(map(self._model.exact, symbol.operands))
        if name == RANGING:
            return every()
        if name == "select":
            condition, *sides = operands
            cases = zip((True, False), map(self.term, sides), strict=True)
            return either(*(every(self._holds(condition, x), own.equals(y)) for x, y in cases))
        if name in ("minsi", "maxsi", "minui", "maxui"):
            x, y = operands
            relation, is_unsigned = "le" if "min" in name else "ge", "ui" in name
            first, second = (self._compare(relation, is_unsigned, *z) for z in ((x, y), (y, x)))
            a, b = map(self.term, operands)
            cases_ = either(every(first, own.equals(a)), every(second, own.equals(b)))
            both = (_RELATIONS[relation](own, z) for z in (a, b))
            return cases_ if is_unsigned else every(*both, cases_)
        if name in DIVISIONS:
            return self._division(own, name, *operands)
        if name in ("truncate", "andi") and (number := operands[1].constant) is not None:
            modulus = 1 << number if name == "truncate" else number + 1
            low = -modulus // 2 if name == "truncate" else 0
            if 0 < modulus <= MAX and modulus.bit_count() == 1:
                congruent = self.term(operands[0]).equals(own + self._fresh() * modulus)
                return every(_between(low, own, low + modulus), congruent)
        return None

    def _division(self, own: Affine, name: str, x: Polynomial, divisor: Polynomial) -> Formula:
        """Nothing is said of a divisor below 1, or of an unsigned dividend from 2^63."""
        is_remainder, is_natural = name.startswith("rem"), x.interval().low >= 0
        quotient = self._model.apply(name.replace("rem", "div"), x, divisor)
        a, d, rest = map(self.term, (x, divisor, x - quotient * divisor))
        down, up = _between(0, rest, d), _between(0, rest * -1, d)
        relation: Formula = own.equals(rest) if is_remainder else up if "ceil" in name else down
        if name == "divsi" and not is_natural:
            relation = either(every(a >= 0, down), every(a < 0, up))
        exceptions = [d < 1] * (divisor.interval().low < 1)
        exceptions += [a < 0] * ("ui" in name and not is_natural)
        self.is_exact &= not exceptions
        return either(relation, *exceptions) if exceptions else relation


def _between(lower: Affine | int, value: Affine, upper: Affine | int) -> Formula:
    return every(value >= lower, value < upper)


def _product_rules(*executions: Execution) -> Iterable[Formula]:
    """`x * n` and `y * n` are equal, or at least `n` apart: so rows of `n` elements don't meet."""
    products = [x for execution in executions for x in execution.products()]
    for (p, ours), (q, theirs) in islice(combinations(products, 2), _MAX_VARIABLES):
        for (n, x), (m, y) in ((a, b) for a in (ours, ours[::-1]) for b in (theirs, theirs[::-1])):
            if n is m:
                below, above = every(x < y, p + n <= q), every(y < x, q + n <= p)
                yield either(every(x.equals(y), p.equals(q)), below, above, n < 0)


class _Set(NamedTuple):
    parameters: tuple[str, ...]
    dimensions: tuple[str, ...]
    formula: Formula


def _set(first: Execution, own: Execution | None, constraints: Iterable[Formula]) -> _Set:
    formula = every(*dict.fromkeys(constraints))
    return _Set(tuple(first.names), tuple(own.names) if own else (), formula)


def can_both_happen(first: Execution, second: Execution) -> bool | None:
    """Whether the constraints of both have a solution. None if that is too costly to find out."""
    rules = list(_product_rules(first, second))
    both = _set(first, second, [*first.constraints, *second.constraints, *rules])
    return _has_remainder(both, (), MAX_OPERATIONS)


def can_happen_without(first: Execution, others: Sequence[Execution]) -> bool | None:
    """Whether `first` has a solution with which none of `others` has one, or None as above."""
    covers = tuple(_set(first, x, x.constraints) for x in others)
    return _has_remainder(_set(first, None, first.constraints), covers, MAX_OPERATIONS)


@lru_cache(1024)
def _has_remainder(whole: _Set, covers: tuple[_Set, ...], operations: int) -> bool | None:
    """Whether `whole` has parameters that no cover has.

    Each question has a context of its own. So threads share none, and no answer depends on what
    was asked before.
    """
    if any(len(x.parameters) + len(x.dimensions) > _MAX_VARIABLES for x in (whole, *covers)):
        return None
    import islpy as isl

    context = isl.Context()

    def convex(space: _Set, constraints: Sequence[Constraint]) -> isl.Set:
        context.set_max_operations(0)  # The reader would print a syntax error for a spent budget.
        found = convex_set(context, space.parameters, space.dimensions, constraints)
        context.set_max_operations(operations)
        return found

    def has_point(known: isl.Set, unions: list[Junction]) -> bool:
        """Try one case of each union at a time, since the first tried mostly has a point."""
        if known.is_empty():
            return False
        if not unions:
            return True
        return any(
            has_point(known.intersect(convex(whole, own)), unions[:-1] + inner)
            for own, inner in map(_conjuncts, unions[-1].parts)
        )

    def points(space: _Set, formula: Formula) -> isl.Set:
        if isinstance(formula, Junction) and formula.is_union:
            found, *rest = (points(space, part) for part in formula.parts)
            for part in rest:
                found = found.union(part)
            return found
        own, unions = _conjuncts(formula)
        found = convex(space, own)
        for union in unions:
            if found.is_empty():
                break
            found = found.intersect(points(space, union)).remove_redundancies()
        return found

    try:
        if not covers:
            own, unions = _conjuncts(whole.formula)
            return has_point(convex(whole, own), unions)
        left = points(whole, whole.formula)
        for cover in covers:
            if left.is_empty():
                break
            left = left.params().subtract(points(cover, cover.formula).params())
        return not left.is_empty()
    except isl.Error:
        return None


def _conjuncts(formula: Formula) -> tuple[list[Constraint], list[Junction]]:
    """Return the constraints and the unions that `formula` is the intersection of."""
    if isinstance(formula, Constraint):
        return [formula], []
    if formula.is_union and len(formula.parts) > 1:
        return [], [formula]
    parts = list(map(_conjuncts, formula.parts))
    return [x for part in parts for x in part[0]], [x for part in parts for x in part[1]]
