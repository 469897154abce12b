"""exp, log, tanh, sin and cos as straight-line arithmetic, on f32 and f64 scalars or vectors.

Each reduces its argument to a short interval and sums a Taylor series there, with enough terms
that the truncation is well under half a unit in the last place.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from mlir import ir

from enzyme_mlir.codegen import simd
from enzyme_mlir.ir import build, types

_LN2 = Fraction("0.693147180559945309417232121458176568075500134360255254120680")
_HALF_PI = Fraction("1.570796326794896619231321691639751442098584699687552910487472")


@dataclass(frozen=True)
class _Format:
    number: type[np.floating]
    bits: int
    fraction_bits: int
    exp_terms: int
    log_terms: int
    sine_terms: int
    sine_limit: float
    """Up to here, three parts of pi/2 reduce an angle accurately."""

    @property
    def bias(self) -> int:
        return (1 << self.bits - self.fraction_bits - 2) - 1

    def bits_of(self, number: float) -> int:
        return int(np.array(number, self.number).view(f"i{self.bits // 8}"))

    def parts(self, exact: Fraction, count: int) -> list[float]:
        """Return `count` numbers of this format whose sum is nearest to `exact`."""
        found: list[float] = []
        for _ in range(count):
            found.append(float(self.number(float(exact - sum(map(Fraction, found))))))
        return found


_FORMATS = {
    32: _Format(np.float32, 32, 23, exp_terms=6, log_terms=4, sine_terms=4, sine_limit=2.0**15),
    64: _Format(np.float64, 64, 52, exp_terms=12, log_terms=10, sine_terms=8, sine_limit=2.0**30),
}


@dataclass(frozen=True)
class _Term:
    """A value with Python's operators. A number beside it takes its type."""

    value: ir.Value

    @property
    def format(self) -> _Format:
        return _FORMATS[simd.width(self.value.type)]

    @property
    def is_float(self) -> bool:
        return isinstance(types.element_or_self(self.value.type), ir.FloatType)

    def like(self, other: _Term | float) -> ir.Value:
        return other.value if isinstance(other, _Term) else build.constant(other, self.value.type)

    def apply(self, name: str, *others: _Term | float) -> _Term:
        return _Term(build.value(name, [self.value, *map(self.like, others)]))

    def __add__(self, other: _Term | float) -> _Term:
        return self.apply("arith.addf" if self.is_float else "arith.addi", other)

    def __sub__(self, other: _Term | float) -> _Term:
        return self.apply("arith.subf" if self.is_float else "arith.subi", other)

    def __mul__(self, other: _Term | float) -> _Term:
        return self.apply("arith.mulf", other)

    def __truediv__(self, other: _Term) -> _Term:
        return self.apply("arith.divf", other)

    def __lshift__(self, count: int) -> _Term:
        return self.apply("arith.shli", count)

    def __rshift__(self, count: int) -> _Term:
        return self.apply("arith.shrsi", count)

    def __and__(self, mask: int) -> _Term:
        return self.apply("arith.andi", mask)

    def fma(self, factor: _Term | float, addend: _Term | float) -> _Term:
        return self.apply("math.fma", factor, addend)

    def test(self, predicate: str, other: float) -> ir.Value:
        return (build.cmpf if self.is_float else build.cmpi)(
            predicate, self.value, self.like(other)
        )

    def unless(self, condition: ir.Value, other: _Term | float) -> _Term:
        return _Term(build.select(condition, self.like(other), self.value))

    def convert(self, name: str = "arith.bitcast") -> _Term:
        """Convert between a float and the integer of its width."""
        bits = self.format.bits
        element = ir.Type.parse(f"i{bits}" if self.is_float else f"f{bits}")
        return _Term(build.value(name, [self.value], types.with_element(self.value.type, element)))


def _polynomial(x: _Term, coefficients: Sequence[float]) -> _Term:
    """Sum by Estrin's scheme, whose chains of dependent ops are short."""
    terms = [_Term(x.like(coefficient)) for coefficient in coefficients]
    while len(terms) > 1:
        paired = [high.fma(x, low) for low, high in zip(terms[::2], terms[1::2], strict=False)]
        terms, x = paired + terms[2 * len(paired) :], x * x
    return terms[0]


def _reduce(x: _Term, period: Fraction, parts: int) -> tuple[_Term, _Term]:
    """Return the integer k nearest to x / period, and x - k * period."""
    # Adding this leaves an integer in the low bits of the sum.
    shifter = 1.5 * 2**x.format.fraction_bits
    shifted = x.fma(float(1 / period), shifter)
    multiple = shifted - shifter
    for part in x.format.parts(period, parts):
        x = multiple.fma(-part, x)
    return shifted.convert() - x.format.bits_of(shifter), x


def _power_of_two(k: _Term) -> _Term:
    return ((k + k.format.bias) << k.format.fraction_bits).convert()


def _split_exp(x: _Term) -> tuple[_Term, _Term]:
    """Return k and q with exp(x) = 2**k * (1 + q)."""
    k, r = _reduce(x, _LN2, 2)
    tail = _polynomial(r, [1 / math.factorial(n + 2) for n in range(x.format.exp_terms)])
    return k, (r * r).fma(tail, r)


def _exp(x: _Term) -> _Term:
    limit = (x.format.bias + x.format.fraction_bits + 2) * math.log(2)
    k, q = _split_exp(x.unless(x.test("ogt", limit), limit).unless(x.test("olt", -limit), -limit))
    # In two steps, since 2**k itself may overflow or be subnormal.
    half = k >> 1
    return (q + 1) * _power_of_two(half) * _power_of_two(k - half)


def _tanh(x: _Term) -> _Term:
    size = x.apply("math.absf")
    k, q = _split_exp(size.unless(size.test("ogt", 20), 20) * 2)
    scale = _power_of_two(k)
    expm1 = scale.fma(q, scale - 1)
    return (expm1 / (expm1 + 2)).apply("math.copysign", x)


def _log(x: _Term) -> _Term:
    """With x = 2**k * (1 + f) and s = f / (2 + f), log(1 + f) is 2 * atanh(s)."""
    format_, shift = x.format, x.format.fraction_bits
    is_subnormal = x.test("olt", 2.0 ** (1 - format_.bias))
    bits = x.unless(is_subnormal, x * 2.0**shift).convert()
    k = (bits - format_.bits_of(math.sqrt(0.5))) >> shift
    f = (bits - (k << shift)).convert() - 1
    exponent = k.unless(is_subnormal, k - shift).convert("arith.sitofp")
    s = f / (f + 2)
    z, half_square = s * s, f * f * 0.5
    tail = _polynomial(z, [2 / (2 * n + 3) for n in range(format_.log_terms)])
    high, low = format_.parts(_LN2, 2)
    # s * f = half_square - s * half_square, which keeps the rounding of s out of the large term.
    correction = half_square - s.fma(z.fma(tail, half_square), exponent * low)
    result = exponent.fma(high, f - correction)
    result = result.unless(x.test("ueq", math.inf), x).unless(x.test("olt", 0), math.nan)
    return result.unless(x.test("oeq", 0), -math.inf)


def _sine(x: _Term, quarter_turns: int) -> _Term:
    """Return sin(x + quarter_turns * pi / 2), for x within the format's limit."""
    k, r = _reduce(x, _HALF_PI, 3)
    k, z, terms = k + quarter_turns, r * r, range(x.format.sine_terms)
    sine_tail = _polynomial(z, [-((-1) ** n) / math.factorial(2 * n + 3) for n in terms])
    cosine_tail = _polynomial(z, [(-1) ** n / math.factorial(2 * n + 4) for n in terms])
    sine, cosine = (r * z).fma(sine_tail, r), z.fma(z.fma(cosine_tail, -0.5), 1)
    result = sine.unless((k & 1).test("ne", 0), cosine)
    result = result.unless((k & 2).test("ne", 0), result.apply("arith.negf"))
    return result if quarter_turns else result.unless(x.test("oeq", 0), x)


_KERNELS: dict[str, Callable[[_Term], _Term]] = {
    "cos": lambda x: _sine(x, 1),
    "exp": _exp,
    "log": _log,
    "sin": lambda x: _sine(x, 0),
    "tanh": _tanh,
}
NAMES = frozenset(_KERNELS)
PERIODIC = frozenset({"cos", "sin"})
"""The kernels that hold only where `is_out_of_range` is false."""


def evaluate(name: str, x: ir.Value) -> ir.Value:
    return _KERNELS[name](_Term(x)).value


def is_out_of_range(x: ir.Value) -> ir.Value:
    angle = _Term(x)
    return angle.apply("math.absf").test("ogt", angle.format.sine_limit)
