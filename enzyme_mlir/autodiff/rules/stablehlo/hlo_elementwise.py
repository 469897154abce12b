"""The arithmetic of derivatives, in StableHLO ops. The formulas are in `tblgen/StableHLO.td`."""

from __future__ import annotations

import math
from collections.abc import Sequence

from mlir import ir

from enzyme_mlir.autodiff import algebra
from enzyme_mlir.autodiff.interface import Helper
from enzyme_mlir.autodiff.rules import elementwise
from enzyme_mlir.autodiff.rules import generated_formulas as formulas
from enzyme_mlir.ir import build, hlo
from enzyme_mlir.ir.hlo import Operand

_NAMES = {"add": "add", "sub": "subtract", "mul": "multiply", "div": "divide", "neg": "negate"}
_ELEMENTARY = {
    "math.cos": "stablehlo.cosine",
    "math.cosh": "chlo.cosh",
    "math.exp": "stablehlo.exponential",
    "math.powf": "stablehlo.power",
    "math.sin": "stablehlo.sine",
    "math.sinh": "chlo.sinh",
}
"""The functions whose names differ by more than the dialect."""

_NODES, _TERMS, _FAR = 32, 14, 40
"""`bessel_slope` uses so many nodes below `_FAR`, and so many terms of a series above it."""


class Algebra(algebra.Algebra):
    """With `share_ties`, equal operands share a derivative that the first would otherwise get."""

    def __init__(
        self, strong_zero: bool = False, is_plain: bool = False, share_ties: bool = False
    ) -> None:
        super().__init__(strong_zero, is_plain)
        self.share_ties = share_ties

    def apply(self, name: str, *operands: Operand) -> ir.Value:
        return build.value(name, hlo.values(operands))

    def elementary(self, name: str, *operands: Operand) -> ir.Value:
        if name == "math.absf":
            return hlo.part("abs", *hlo.values(operands))
        return self.apply(_ELEMENTARY.get(name, name.replace("math", "stablehlo")), *operands)

    def like(self, number: float, like: ir.Value) -> ir.Value:
        return hlo.constant(number, like.type)

    def select(self, condition: ir.Value, a: Operand, b: Operand) -> ir.Value:
        return hlo.select(condition, a, b)

    def equal(self, a: Operand, b: Operand) -> ir.Value:
        return hlo.compare("EQ", a, b)

    def at_least(self, a: Operand, b: Operand) -> ir.Value:
        return hlo.compare("GE", a, b)

    def less(self, a: Operand, b: Operand) -> ir.Value:
        return hlo.compare("LT", a, b)

    def either(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return hlo.apply("or", a, b)

    def both(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return hlo.apply("and", a, b)

    def cast(self, number: ir.Value, element: ir.Type) -> ir.Value:
        return hlo.convert(number, element)

    def re(self, z: ir.Value) -> ir.Value:
        return hlo.part("real", z)

    def im(self, z: ir.Value) -> ir.Value:
        return hlo.part("imag", z)

    def conj(self, z: ir.Value) -> ir.Value:
        return hlo.conj(z)

    def complex(self, re: Operand, im: Operand) -> ir.Value:
        return hlo.complex_of(re, im)

    def first(self, d: ir.Value, x: ir.Value, y: ir.Value, chosen: ir.Value) -> ir.Value:
        """Return the part of `d` that belongs to `x`, when `chosen` is `x` or `y`."""
        if not self.share_ties:
            return self.select(self.equal(chosen, x), d, 0)
        # XLA may compute `x` twice, rounded in two ways, so that `chosen` equals neither operand.
        wins = hlo.compare("GE" if chosen.owner.name == "stablehlo.maximum" else "LE", x, y)
        share = self.select(self.equal(x, y), self.like(0.5, d), 1)
        return self.select(wins, self.mul(d, share), 0)

    def second(self, d: ir.Value, x: ir.Value, y: ir.Value, chosen: ir.Value) -> ir.Value:
        if self.share_ties:
            return self.first(d, y, x, chosen)
        return self.select(self.equal(chosen, x), 0, d)

    def direction(self, x: ir.Value) -> ir.Value:
        """Return `x / |x|`. At zero that is 1, but for a complex zero under JAX's convention."""
        if not hlo.is_complex(x):
            return self.select(self.at_least(x, 0), hlo.constant(1, x.type), -1)
        if self.is_plain:
            size = hlo.part("abs", x)
            size = self.select(self.equal(size, 0), 1, size)
            return self.complex(self.div(self.re(x), size), self.div(self.im(x), size))
        is_zero = self.equal(x, 0)
        unit = formulas.unit(self, self.select(is_zero, 1, x))
        return self.select(is_zero, 0, unit) if self.share_ties else unit

    def bessel_slope(self, x: ir.Value) -> ir.Value:
        """Return the derivative of `exp(-|x|) I1(x)`, for which CHLO has no op.

        It is the mean of `(cos t - 1) cos t exp(|x| (cos t - 1))` over a half turn, to which the
        midpoint rule converges geometrically. Far out, Hankel's expansion takes over.
        """
        size = hlo.part("abs", x)
        is_far = self.at_least(size, _FAR)
        near, far = self.select(is_far, 0, size), self.select(is_far, size, _FAR)
        mean = series = hlo.constant(0, x.type)
        for node in range(_NODES):
            drop = -2 * math.sin(math.pi * (node + 0.5) / _NODES / 2) ** 2
            height = hlo.apply("exponential", self.mul(near, drop))
            mean = self.add(mean, self.mul(height, drop * (1 + drop) / _NODES))
        for k in reversed(range(_TERMS)):
            term = math.prod(((2 * j - 1) ** 2 - 4) / (8 * j) for j in range(1, k + 1))
            series = self.div(self.add(series, -(k + 0.5) * term), far)
        tail = self.mul(series, hlo.apply("rsqrt", self.mul(far, 2 * math.pi)))
        return self.select(is_far, tail, mean)

    def _arithmetic(
        self, name: str, operands: Sequence[Operand], flags: build.Attributes | None = None
    ) -> ir.Value:
        return hlo.apply(_NAMES[name], *operands)


class Partials(elementwise.Partials):
    def algebra(self, driver: Helper, op: ir.Operation) -> Algebra:
        if op.name == "chlo.zeta" and driver.is_active(op.operands[0]):
            raise driver.refusal(op, "'chlo.zeta' has no derivative in its exponent")
        return Algebra(
            driver.algebra.strong_zero, driver.algebra.is_plain, hlo.SHARED_TIES in op.attributes
        )
