"""Turns a polynomial back into ops, which cannot fault wherever they stand.

2 * n - 1    ==>    %0 = arith.muli %n, %c2;  %1 = arith.subi %0, %c1
"""

from __future__ import annotations

from functools import partial, reduce
from typing import Self

from mlir import ir

from enzyme_mlir.analysis.operations import DIVISIONS, PREDICATES
from enzyme_mlir.analysis.polynomials import MIN, Polynomial, Symbol
from enzyme_mlir.ir import build, types


def leaf_of(symbol: Symbol, value: ir.Value) -> ir.Value:
    """Build a symbol that stands for a value or for its extent, with `value` as that value."""
    if symbol.axis is not None:
        name = "memref.dim" if types.is_handle(value.type) else "tensor.dim"
        return build.value(name, [value, build.index(symbol.axis)], types.index())
    return value if value.type == types.integer(1) else build.cast_integer(value, types.index())


class PolynomialBuilder:
    """Builds each polynomial once, for a run of insertion points that follow one another."""

    def __init__(self, known: dict[Polynomial, ir.Value] | None = None) -> None:
        self._known = dict(known or {})

    def inner(self) -> Self:
        """Return one for a region that is built here."""
        return type(self)(self._known)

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
        if symbol.value is not None:
            return leaf_of(symbol, symbol.value)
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
