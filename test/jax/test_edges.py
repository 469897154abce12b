"""Ties, zeros, infinities, bounds and empty arrays, which random inputs miss. JAX is the oracle."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from against_jax import Outcome, batch, compare, derivatives, is_inexact
from hlo_harness import WIDTH, run
from jax import lax

import enzyme_mlir.jax as ours
from enzyme_mlir import Error

NUMBERS = np.array([0.0, -0.0, 1, -1, 0.1, 2, -2.5, np.inf, -np.inf, np.nan])
CUTS = np.array([0, 0.5, -2, 2, 2j, -2j, -1 + 1j, -1 - 1j, complex(-2, -0.0), complex(-0.0, 2)])
TIED = np.array(
    [[1.0, 3, 3, 0, -0.0, 3], [0, 0, 2, 2, 0, 1], [-np.inf] * 6, [1, np.nan, 2, 2, 0, 1]]
)
OUTSIDE = np.array([0, 7, 2, 2, -9, 5, 6])
MODES = ("clip", "fill", "promise_in_bounds")


def grid(count, numbers=NUMBERS):
    return list(map(np.array, zip(*itertools.product(numbers, repeat=count), strict=True)))


def each(*functions):
    """Stack the results, and give each function its own operands so that no NaN hides another."""
    return lambda *args: [f(*x) for f, *x in zip(functions, *args, strict=True)]


def apart(functions, *args):
    return each(*functions), *(np.stack([x] * len(functions)) for x in args)


def pool(start, combine, *how):
    return lambda x: lax.reduce_window(x, start, combine, (1, 3), (1, 2), *how)


def update(name, **options):
    return lambda x, i, u: getattr(x.at[i], name)(u, **options)


CASES = {
    "unary": apart([lax.abs, lax.sign, lax.acosh, lax.sqrt, lax.cbrt, lax.atanh], NUMBERS),
    "whole powers": apart([lambda x, n=n: x**n for n in (-2, 0, 1, 2, 3, 4, 7)], NUMBERS),
    "binary": apart([lax.max, lax.min, lax.rem, lax.atan2, jnp.mod], *grid(2)),
    "fused bound": (
        lambda low, high: jax.random.truncated_normal(jax.random.key(0), low, high),
        *(np.array([[0.0, 0.3, 2], [1.5, 1, 0.4]]) + shift for shift in (0.5, 1.5)),
    ),
    "clamp": (lax.clamp, *grid(3)),
    "branch cuts": apart([lax.abs, lax.sign, lax.acosh, lax.asinh, lax.asin, lax.atanh], CUTS),
    "bits": (lambda x: (x.view(np.int64) + 1).view(float) * x + x.view(np.float32)[::2], TIED[0]),
    "extremes": apart(
        [lambda x: x.max(1), lambda x: x.min(0), lambda x: lax.cummax(x, 1)], TIED[:3]
    ),
    "products": apart([lambda x: x.prod(1), lambda x: x.cumprod(1)], TIED[:2]),
    "any body": (lambda x: lax.reduce(x, 3.0, lambda a, b: a + 2 * b, (1,)), TIED[:2]),
    "order": apart([jnp.sort, lambda x: lax.top_k(x, 3), lambda x: jnp.median(x[:2], 1)], TIED),
    "pooling": apart([pool(-np.inf, lax.max, "VALID"), pool(np.inf, lax.min, "SAME")], TIED[:2]),
    "pooling from zero": (pool(0.0, lax.max, "SAME"), TIED[:2]),
    "gather": apart([lambda x, i, m=m: x.at[i].get(mode=m) for m in MODES], TIED[0], OUTSIDE),
    "scatter": apart(
        [update(x, mode=m) for x in ("set", "add") for m in MODES] + [update("max"), update("min")],
        TIED[0],
        OUTSIDE,
        np.array([1.0, 4, 3, 3, 1, 3, 5]),
    ),
    "unique scatter": apart(
        [update(x, mode=m, unique_indices=True) for x, m in [("set", MODES[2]), ("mul", "drop")]],
        TIED[0],
        np.array([3, 9, 1]),
        np.array([2.0, 4, 0]),
    ),
    "windows": (
        lambda x, i: (lax.dynamic_slice(x, i, (2, 3)), lax.dynamic_update_slice(x, x[:1, :2], -i)),
        TIED[:2],
        np.array([5, -9]),
    ),
    "empty": apart(
        [
            jnp.sort,
            jnp.cumprod,
            lambda x: x.prod(1),
            lambda x: x @ x.T,
            lambda x: x.sum(1),
            lambda x: x[:, np.int32([])],
            lambda x: jnp.pad(x, 1),
            lambda x: jnp.ones((2, 3)).at[:, np.int32([])].max(x),
            pool(-np.inf, lax.max, "VALID"),
        ],
        np.zeros((2, 0)),
    ),
    "float8": apart(
        [
            jnp.abs,
            jnp.square,
            jnp.max,
            lambda x: jnp.maximum(x, 1),
            lambda x: x.astype(float) @ x.astype(float),
        ],
        TIED[0].astype(jnp.float8_e4m3fn),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_like_jax(name):
    function, *args = CASES[name]
    varied = [i for i, x in enumerate(args) if is_inexact(x)]
    recipes = derivatives(function, args, varied, np.random.default_rng(0))
    recipes |= batch(function, [args] * WIDTH, (0,) * len(args))
    verdicts = compare(recipes)
    if name == "pooling from zero":
        del verdicts["vjp"]  # JAX has none.
    assert not {mode: x.reason for mode, x in verdicts.items() if x.outcome != Outcome.AGREES}


def test_what_is_discarded_adds_nothing():
    def f(x):
        outside = jnp.arccosh(x) + lax.atan2(x - 1, x - 1) + lax.rem(x, x - 1) + jnp.log(-x).max(0)
        return jnp.where(x > 1, outside, x).sum() + jnp.sqrt(jnp.where(x > 1, x, 1) - 1).sum()

    x = np.array([0.5, 1.0, -1.0])
    assert [list(run(mode(f), x)) for mode in (ours.grad, ours.jacfwd)] == [[1, 1, 1]] * 2


@jax.jit
def _in_exponent(x):
    return lax.zeta(x, 2.0)


def _applied(x):
    return lax.map(lambda row: row.at[OUTSIDE].apply(jnp.sin), x)


def _in_order(x):
    return lax.polygamma(x, 2.0)


@pytest.mark.parametrize("mode", [ours.jacfwd, ours.jacrev])
@pytest.mark.parametrize(
    ("function", "primitive", "line"),
    [(_in_exponent, "zeta", 2), (_applied, "scatter", 1), (_in_order, "polygamma", 1)],
)
def test_a_refusal_names_the_primitive_and_the_line(mode, function, primitive, line):
    with pytest.raises(Error, match=f"cannot [a-z ]+ '{primitive}'") as caught:
        mode(function)(TIED)
    first = getattr(function, "__wrapped__", function).__code__.co_firstlineno
    assert caught.value.position[:2] == (__file__, first + line)
