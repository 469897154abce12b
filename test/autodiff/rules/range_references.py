"""The derivative of each elementwise function in mpmath, and where to compare a rule with it."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import ml_dtypes
import numpy as np
from mpmath import MPContext

mp = MPContext()
mp.prec = 160


class Points:
    """Draws numbers of one float type. They come as doubles that the type holds exactly."""

    def __init__(self, dtype, count, is_complex):
        self.dtype, self.count, self.is_complex = dtype, count, is_complex
        self.info, self.rng = ml_dtypes.finfo(dtype), np.random.default_rng(0)
        self.bits, self.top = self.info.nmant + 1, self.info.maxexp
        self.bottom = self.info.minexp - self.info.nmant

    def rounded(self, x):
        if np.iscomplexobj(x):
            return self.rounded(x.real) + 1j * self.rounded(x.imag)
        largest = float(self.info.max)
        return np.clip(np.nan_to_num(x), -largest, largest).astype(self.dtype).astype(float)

    def uniform(self, low, high):
        return self.rng.uniform(low, high, self.count)

    def signs(self):
        return self.rng.choice([-1.0, 1.0], self.count)

    def mixed(self, *kinds):
        return np.choose(self.rng.integers(len(kinds), size=self.count), kinds)

    def ends(self):
        """Return exponents near and beyond the ends of the range."""
        low = self.uniform(self.bottom - 2, self.info.minexp + 12)
        return self.mixed(low, self.uniform(self.top - 2, self.top + 1))

    def exponents(self):
        return self.mixed(self.ends(), self.uniform(self.bottom, self.top), self.uniform(-6, 6))

    def near(self, x):
        return x * (1 + self.signs() * np.exp2(self.uniform(-self.bits, -1)))

    def real(self, hard=None):
        """Return numbers of every size, and `hard` ones: by default, those near 1."""
        hard = self.near(1) if hard is None else hard(self, self.ends())
        x = self.signs() * self.mixed(*(np.exp2(self.exponents()) for _ in range(2)), hard)
        info = self.info
        corners = [0, 1, 2, 0.5, info.smallest_subnormal, info.tiny, info.max]
        x[self.rng.choice(self.count, 14, replace=False)] = np.outer([1, -1], corners).ravel()
        return self.rounded(x)

    def any(self, hard=None):
        if not self.is_complex:
            return self.real(hard)
        x = self.real(hard)
        other = self.mixed(self.real(), x * self.uniform(-2, 2), self.near(np.pi / 2), 0 * x)
        return self.rounded((x + 1j * self.rounded(other)) * self.mixed(1, 1j))


def one(hard=None):
    """`hard` finds the argument at which the derivative is about 2 to a given power."""
    return lambda p: [p.any(hard)]


def pair(p):
    x = p.any()
    related = p.near(x) * (1j if p.is_complex else 1), np.sqrt(abs(x) / np.exp2(p.exponents()))
    return [x, p.rounded(p.mixed(p.any(), *related))]


def triple(p):
    return [p.any() for _ in range(3)]


def base_and_exponent(p):
    x = p.any()
    aimed = p.exponents() / np.log2(abs(x))
    y = p.rounded(p.mixed(p.any(), aimed, aimed + 1, p.uniform(-5, 5), p.uniform(-5, 5).round()))
    return [x, y if p.is_complex else np.where(x < 0, np.round(y), y)]


def base_and_integer(p):
    n = (p.signs() * np.exp2(p.mixed(p.uniform(-2, 5), p.uniform(0, 30)))).round()
    n[0] = -(2**31)
    aimed = np.exp2(p.exponents() / (n - 1)) * p.signs()
    return [p.rounded(p.mixed(p.any(), aimed)), n]


def scaled(p):
    return [p.any(), p.uniform(p.bottom - 5, p.top + 5).round()]


def order_and_argument(whole):
    def draw(p):
        order, x = p.uniform(1.1, 9), p.any()
        return [p.rounded(np.where(whole | (x < 0), order.round() + 1, order)), x]

    return draw


class Reference(NamedTuple):
    partials: Callable
    """Gives the partial derivatives, or for a function that is not holomorphic, a pair for each:
    those by the real and by the imaginary part. One is None where the rule has none."""
    points: Callable = one()
    slack: Callable | None = None
    """Gives a factor for the tolerance."""


def _tail(rate):
    return one(lambda p, power: power * np.log(2) / rate)


def _power(x, y):
    if x == 0:
        return [y * x ** (y - 1) if y else 0, 0 if mp.re(y) > 0 else mp.nan]
    power = x**y if abs(y) < 2**70 or abs(x) == 1 or mp.im(x) else abs(x) ** y
    return [y * power / x, power * mp.log(x)]


def _power_condition(x, y):
    """A complex power is exp(y log x), and a change in the last place of y moves it so far."""
    return 1 + abs(y * mp.log(x)) + abs(y) if isinstance(x, mp.mpc) and x else 1


def _ratio(x, y):
    return x / (x + 1j * y) / (x - 1j * y) if isinstance(x, mp.mpc) else x / (x * x + y * y)


def _angle(x):
    return -_ratio(x.imag, x.real), _ratio(x.real, x.imag)


def _chosen(pick):
    def partials(*operands):
        position = operands.index(pick(*operands))
        return [int(i == position) for i in range(len(operands))]

    return partials


def _off_cut(slope, axis):
    """On a branch cut the sign of a zero decides, and mpmath has none."""

    def partials(x):
        is_on_axis = isinstance(x, mp.mpc) and mp.im(x / axis) == 0
        return [mp.nan if is_on_axis and mp.im(slope(x)) else slope(x)]

    return partials


def _real_where(test, slope):
    return lambda x: [slope(x) if isinstance(x, mp.mpc) or test(x) else mp.nan]


def _gaussian(x):
    return 2 / mp.sqrt(mp.pi) * mp.exp(-x * x)


def _bessel_slope(x):
    x = abs(x)
    if x > 2**30:
        return -(1 - mp.mpf(9) / 8 / x) / mp.sqrt(8 * mp.pi * x**3)
    first = mp.besseli(1, x)
    return mp.exp(-x) * (mp.besseli(0, x) - first - (first / x if x else 0.5))


@cache
def _zeta(s, x):
    """Hurwitz's, by the Euler-Maclaurin formula. That of mpmath gives up on tiny values."""
    if x < 0:
        if x > -30:
            return x**-s + _zeta(s, x + 1)
        return _zeta(s, mp.frac(x)) + (-1) ** s * (_zeta(s, mp.frac(-x)) - _zeta(s, 1 - x))
    end, head = x + 20, mp.fsum((x + k) ** -s for k in range(20))
    terms = (
        mp.bernoulli(k) / mp.fac(k) * mp.rf(s, k - 1) / end ** (k - 1) for k in range(2, 20, 2)
    )
    return head + end**-s * (end / (s - 1) + 0.5 + mp.fsum(terms))


def _zeta_slack(s, x):
    """Terms of both signs are summed for a negative x. Otherwise, as for a complex power."""
    if x < 0:
        return max(1, 2 ** (s + 1) / abs(_zeta(s, x)))
    return 1 if s == int(s) else 1 + abs(s * mp.log(x))


def _digamma_slack(x):
    """It has zeros, near which the error is that of the terms which cancel."""
    return 2 * max(1, mp.log(3 + abs(x)) / abs(mp.digamma(x)))


def _bessel_slack(x):
    return max(1, 0.05 / abs(_bessel_slope(x))) if abs(x) < 3 else 1


GAUSSIAN_TAIL = one(lambda p, power: np.sqrt(abs(power) * np.log(2)))

REFERENCES = {
    "identity": Reference(lambda x: [1]),
    "neg": Reference(lambda x: [-1]),
    "add": Reference(lambda x, y: [1, 1], pair),
    "sub": Reference(lambda x, y: [1, -1], pair),
    "mul": Reference(lambda x, y: [y, x], pair),
    "square": Reference(lambda x: [2 * x]),
    "fma": Reference(lambda x, y, z: [y, x, 1], triple),
    "div": Reference(lambda x, y: [1 / y, -x / y**2], pair),
    "rem": Reference(lambda x, y: [1, -mp.sign(x / y) * mp.floor(abs(x / y))], pair),
    "max": Reference(_chosen(max), pair),
    "min": Reference(_chosen(min), pair),
    "fdim": Reference(lambda x, y: [int(x > y), -int(x > y)], pair),
    "clamp": Reference(
        _chosen(lambda *x: sorted(x)[1]), lambda p: [p.any(), -abs(p.any()), abs(p.any())]
    ),
    "clamp between": Reference(
        lambda low, x, high: [int(x < low), int(low <= x <= high), int(high < x)],
        lambda p: [-abs(p.any()) - 1, p.any(), abs(p.any())],
    ),
    "copysign": Reference(lambda x, y: [mp.sign(x * y) or mp.nan, 0], pair),
    "first": Reference(lambda x, y: [1, 0], pair),
    "ldexp": Reference(lambda x, n: [mp.ldexp(1, int(n)), None], scaled),
    "sqrt": Reference(_off_cut(lambda x: 1 / (2 * mp.sqrt(x)), 1)),
    "rsqrt": Reference(
        _off_cut(lambda x: -1 / (2 * x * mp.sqrt(x)), 1), one(lambda p, k: np.exp2(k / -1.5))
    ),
    "cbrt": Reference(lambda x: [1 / (3 * mp.cbrt(x * x))]),
    "exp": Reference(lambda x: [mp.exp(x)], _tail(1)),
    "exp2": Reference(lambda x: [mp.ln2 * 2**x], _tail(np.log(2))),
    "exp10": Reference(lambda x: [mp.ln10 * 10**x], _tail(np.log(10))),
    "log": Reference(lambda x: [1 / x]),
    "log2": Reference(lambda x: [1 / (x * mp.ln2)]),
    "log10": Reference(lambda x: [1 / (x * mp.ln10)]),
    "log1p": Reference(lambda x: [1 / (1 + x)]),
    "logistic": Reference(lambda x: [mp.sech(x / 2) ** 2 / 4], _tail(1)),
    "pow": Reference(_power, base_and_exponent, _power_condition),
    "powi": Reference(lambda x, n: [_power(x, n)[0], None], base_and_integer, _power_condition),
    "sin": Reference(lambda x: [mp.cos(x)], _tail(1)),
    "cos": Reference(lambda x: [-mp.sin(x)], _tail(1)),
    "tan": Reference(lambda x: [mp.sec(x) ** 2], _tail(2)),
    "sinh": Reference(lambda x: [mp.cosh(x)], _tail(1)),
    "cosh": Reference(lambda x: [mp.sinh(x)], _tail(1)),
    "tanh": Reference(lambda x: [mp.sech(x) ** 2], _tail(2)),
    "asin": Reference(_off_cut(lambda x: 1 / mp.sqrt((1 - x) * (1 + x)), 1)),
    "acos": Reference(_off_cut(lambda x: -1 / mp.sqrt((1 - x) * (1 + x)), 1)),
    "atan": Reference(lambda x: [_ratio(1 + 0 * x, x)], one(lambda p, k: np.exp2(k / -2))),
    "asinh": Reference(_off_cut(lambda x: 1 / mp.sqrt(1 + x * x), 1j)),
    "acosh": Reference(
        lambda x: [1 / (mp.sqrt(x - 1) * mp.sqrt(x + 1)) if mp.im(x) or x.real > 1 else mp.nan]
    ),
    "atanh": Reference(_real_where(lambda x: abs(x) < 1, lambda x: 1 / ((1 - x) * (1 + x)))),
    "atan2": Reference(lambda y, x: [_ratio(x, y), -_ratio(y, x)], pair),
    "hypot": Reference(lambda x, y: [x / mp.hypot(x, y), y / mp.hypot(x, y)], pair),
    "abs": Reference(
        lambda x: [(x.real / abs(x), x.imag / abs(x)) if isinstance(x, mp.mpc) else x / abs(x)]
    ),
    "angle": Reference(lambda x: [_angle(x)]),
    "sign": Reference(lambda x: [tuple(1j * x / abs(x) * turn for turn in _angle(x))]),
    "conj": Reference(lambda x: [(1, -1j)]),
    "re": Reference(lambda x: [(1, 0)]),
    "im": Reference(lambda x: [(0, 1)]),
    "create": Reference(lambda x, y: [1, 1j], lambda p: [p.real(), p.real()]),
    "erf": Reference(lambda x: [_gaussian(x)], GAUSSIAN_TAIL),
    "erfc": Reference(lambda x: [-_gaussian(x)], GAUSSIAN_TAIL),
    "erf_inv": Reference(_real_where(lambda x: abs(x) < 1, lambda x: 1 / _gaussian(mp.erfinv(x)))),
    "lgamma": Reference(lambda x: [mp.digamma(x)], slack=_digamma_slack),
    "digamma": Reference(lambda x: [_zeta(2, x)]),
    "polygamma": Reference(
        lambda n, x: [None, (-1) ** n * mp.fac(n + 1) * _zeta(n + 2, x)],
        order_and_argument(True),
        lambda n, x: _zeta_slack(n + 2, x),
    ),
    "zeta": Reference(
        lambda s, x: [None, -s * _zeta(s + 1, x)],
        order_and_argument(False),
        lambda s, x: _zeta_slack(s + 1, x),
    ),
    "bessel_i1e": Reference(lambda x: [_bessel_slope(x)], slack=_bessel_slack),
}
