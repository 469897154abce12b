"""Keeps a derivative that is zero from becoming NaN where it meets an infinity or a NaN.

    %t = arith.mulf %d, %p     ==>     %t' = %d == 0 ? (%t == %t ? %t : 0) : %t

The plainer `%d == 0 ? 0 : %t` has the same value, but not the same derivative: `%d` may be passing
through zero, as a residual does at a perfect fit. So that form is only for code that will not be
differentiated again. A guard is known by its shape, and forward mode gives its tangent one too.
"""

from __future__ import annotations

import math

from mlir import ir

from enzyme_mlir.dialect.marks import generated_functions
from enzyme_mlir.ir import build, hlo, types, walk

Conditions = tuple[tuple[ir.Value, bool], ...]
"""The outcomes of primal conditions that must all hold, or else a derivative is discarded."""

PRODUCTS = ("arith.mulf", "complex.mul", "stablehlo.multiply")
QUOTIENTS = ("arith.divf", "complex.div", "stablehlo.divide")
SELECTS = ("arith.select", "stablehlo.select")

_COMPARISONS = ("arith.cmpf", "complex.eq", "stablehlo.compare")
_OEQ = 1
_LINEAR = frozenset(
    {
        *(f"arith.{name}" for name in "addf extf negf subf truncf".split()),
        *(f"complex.{name}" for name in "add conj create im neg re sub".split()),
        *(f"stablehlo.{name}" for name in "add complex convert imag negate real subtract".split()),
    }
)
_MAX_DEPTH = 8
"""How many ops may lie between a derivative and a term that is seen to vanish with it."""


def guard(derivative: ir.Value, term: ir.Value, kept: Conditions | None = None) -> ir.Value:
    """Return `term`, which is linear in `derivative` element by element, and zero where that is.

    If it is known when `derivative` is `kept`, its other zeros are left to make NaN.
    """
    if kept == () or vanishes(term, derivative, always=True):
        return term
    is_hlo = _is_hlo(term)
    if kept is None:
        return without_nan(term, is_zero(derivative, is_hlo))
    for condition, outcome in kept:
        sides = [term, _zero(term, is_hlo)]
        term = _select(condition, *(sides if outcome else sides[::-1]), is_hlo=is_hlo)
    return term


def either(a: Conditions | None, b: Conditions | None) -> Conditions | None:
    """Return the conditions under which `a` or `b` holds, if there are such."""
    if a is None or b is None:
        return None
    if a[: len(b)] == b[: len(a)]:
        return min(a, b, key=len)
    return a[:-1] if a[:-1] == b[:-1] and a[-1][0] == b[-1][0] else None


def without_nan(term: ir.Value, where: ir.Value) -> ir.Value:
    """Return `term` with zero in place of NaN, `where` a condition holds."""
    is_hlo = _is_hlo(term)
    number = _select(_equal(term, term, is_hlo), term, _zero(term, is_hlo), is_hlo=is_hlo)
    return _select(where, number, term, is_hlo=is_hlo)


def is_zero(derivative: ir.Value, is_hlo: bool = False) -> ir.Value:
    return _equal(derivative, _zero(derivative, is_hlo), is_hlo)


def condition_of(select: ir.Operation) -> ir.Value | None:
    """If `select` is the outer one of a guard, return where it takes NaN for zero."""
    if select.name not in SELECTS:
        return None
    where, number, term = select.operands
    inner = walk.definer(number)
    if inner is None or inner.name != select.name or inner.operands[1] != term:
        return None
    is_guard = number_in(inner.operands[2]) == 0 and _compared(inner.operands[0]) == [term, term]
    return where if is_guard else None


def derivative_of(select: ir.Operation) -> ir.Value | None:
    """If `select` is the outer one of a guard that tests a derivative for zero, return that."""
    sides = [] if (where := condition_of(select)) is None else _compared(where)
    return sides[0] if sides and number_in(sides[1]) == 0 else None


def shorten_guards(module: ir.Operation) -> None:
    """Give the guards of generated functions the plainer form. Nothing may differentiate them."""
    for op in (x for f in generated_functions(module) for x in walk.named(f, *SELECTS)):
        derivative = derivative_of(op)
        if derivative is not None and vanishes(op.operands[2], derivative, always=False):
            inner = op.operands[1].owner.operation
            test, op.operands[1] = inner.operands[0].owner.operation, inner.operands[2]
            for unused in (inner, test):
                if not walk.is_used(unused.result):
                    unused.erase()


def vanishes(term: ir.Value, derivative: ir.Value, always: bool, depth: int = _MAX_DEPTH) -> bool:
    """Whether `term` is zero where `derivative` is: `always`, or unless it is NaN."""
    if term == derivative or number_in(term) == 0:
        return True
    if (op := walk.definer(term)) is None or not depth:
        return False
    operands = list(op.operands)
    if op.name in PRODUCTS or op.name in QUOTIENTS:
        linear, factor = operands
        if op.name in PRODUCTS and factor == derivative:
            linear, factor = factor, linear
        if always and not _is_regular(factor):
            return False
        operands = [linear]
    elif op.name in SELECTS:
        operands = operands[1:]
    elif op.name not in _LINEAR:
        return False
    return all(vanishes(x, derivative, always, depth - 1) for x in operands)


def _is_regular(factor: ir.Value) -> bool:
    """Whether it is a constant that is finite and not zero, or a StableHLO choice of such."""
    if (op := walk.definer(factor)) is not None and op.name == "stablehlo.select":
        return all(map(_is_regular, list(op.operands)[1:]))
    return 0 < abs(number_in(factor) or 0) < math.inf


def number_in(value: ir.Value) -> float | None:
    """Return the real number that is in every element of `value`, if that is a constant."""
    if (op := walk.definer(value)) is None:
        return None
    if op.name in ("enzyme.broadcast", "tensor.splat", "vector.broadcast"):
        return number_in(op.operands[0])
    if op.name == "stablehlo.complex" and number_in(op.operands[1]) == 0:
        return number_in(op.operands[0])
    if op.name == "complex.constant":
        real, imaginary = map(ir.FloatAttr, ir.ArrayAttr(op.attributes["value"]))
        return real.value if imaginary.value == 0 else None
    constant = op.attributes.get("value")
    return constant.value if isinstance(constant, ir.FloatAttr) else hlo.number_in(value)


def _compared(condition: ir.Value) -> list[ir.Value]:
    """Return the operands of `condition` if it is a test of equality."""
    op = walk.definer(condition)
    if op is None or op.name not in _COMPARISONS:
        return []
    if op.name == "arith.cmpf" and ir.IntegerAttr(op.attributes["predicate"]).value != _OEQ:
        return []
    is_other = hlo.is_hlo(op) and hlo.keyword(op, "comparison_direction") != "EQ"
    return [] if is_other else list(op.operands)


def _is_hlo(term: ir.Value) -> bool:
    return (op := walk.definer(term)) is not None and hlo.is_hlo(op)


def _zero(like: ir.Value, is_hlo: bool) -> ir.Value:
    return hlo.constant(0, like.type) if is_hlo else build.full_like(0, like)


def _equal(a: ir.Value, b: ir.Value, is_hlo: bool) -> ir.Value:
    if is_hlo:
        return hlo.compare("EQ", a, b)
    if isinstance(a.type, ir.ComplexType):
        return build.value("complex.eq", [a, b], types.integer(1))
    return build.cmpf("oeq", a, b)


def _select(condition: ir.Value, *sides: ir.Value, is_hlo: bool) -> ir.Value:
    return (hlo.select if is_hlo and types.is_tensor(condition.type) else build.select)(
        condition, *sides
    )
