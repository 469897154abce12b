"""What JAX's `where` and its kin discard adds nothing to a derivative, not even NaN."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose

import enzyme_mlir.jax as ours

POINTS = np.float32([-1, 0, 4])


def bad(x):
    return x * jnp.sqrt(x)


@jax.custom_jvp
def ruled(x):
    return bad(x)


ruled.defjvp(lambda x, d: (ruled(x[0]), d[0] * 1.5 * jnp.sqrt(x[0])))


def _before_a_branch(x):
    root = jnp.sqrt(x)
    return lax.cond(x > 0, lambda: x * root, lambda: x * x)


def _ended_lanes(x):
    """JAX runs the body for all elements, and keeps the old state of those that have ended."""

    def one(x):
        return lax.while_loop(lambda s: s[0], lambda s: (False, bad(x)), (x > 0, x * x))[1]

    return jax.vmap(one)(jnp.stack([x, 4 + 0 * x]))[0]


SCALARS = {
    "where": lambda x: jnp.where(x > 0, bad(x), x * x),
    "before_a_branch": _before_a_branch,
    "ended_lanes": _ended_lanes,
    "custom_rule": lambda x: jnp.where(x > 0, ruled(x), x * x),
    "scan": lambda x: jnp.where(
        x > 0, lax.scan(lambda a, _: (jnp.sqrt(a), None), x, length=2)[0] ** 6, x * x
    ),
}


@pytest.mark.parametrize("name", SCALARS)
def test_first_and_second_derivatives_of_a_batch(name):
    f = SCALARS[name]

    def total(x):
        return ours.vmap(f)(x).sum()

    def everything(x):
        return ours.jvp(ours.grad(total), (x,), (jnp.ones_like(x),))

    first, second = jax.jit(everything)(POINTS)
    assert_allclose(first, [-2, 0, 3], rtol=1e-5)
    assert_allclose(second, [2, 2, 0.375], rtol=1e-5)


def test_extremes_pass_nan_on_as_in_jax():
    def pooled(y):
        return lax.reduce_window(y, -np.inf, lax.max, (2,), (1,), "VALID")

    def gradients(api, x):
        extremes = pooled, jnp.max, jax.nn.relu, lambda y: jnp.clip(y, 1, 3)
        return [api.grad(lambda v, f=f: f(jnp.sqrt(v)).sum())(x) for f in extremes]

    x = np.float32([1, 0, -1, 64])
    got, want = (jax.jit(gradients, static_argnums=0)(api, x) for api in (ours, jax))
    assert np.isnan(got).any(1).all()
    assert_allclose(got, want, rtol=1e-6)


def _convolve(x, w):
    return lax.conv(x[:, None], w.T[:, None], (1,), "VALID")[:, :, 0]


@pytest.mark.parametrize("product", [jnp.matmul, _convolve])
def test_contractions_whose_discarded_rows_and_columns_are_not_finite(product):
    rng = np.random.default_rng(0)
    x, w = (np.float32(rng.random(shape) + 1) for shape in [(4, 2), (2, 3)])
    mask = np.outer([1, 0, 1, 0], [1, 1, 0]).astype(bool)

    def f(x, w):
        return (jnp.where(mask, product(jnp.sqrt(x), w), 0) ** 2).sum()

    def derivatives(api, x, w):
        gradient = api.grad(f, (0, 1))
        along = api.jvp(gradient, (x, w), (jnp.ones_like(x), jnp.ones_like(w)))
        return along, api.grad(lambda *a: sum(d.sum() for d in gradient(*a)), (0, 1))(x, w)

    wanted = jax.tree.leaves(jax.jit(lambda *a: derivatives(jax, *a))(x, w))
    x[1], x[3], w[:, 2] = [np.inf, -1], 0, [np.nan, -np.inf]
    compiled = jax.jit(lambda *a: derivatives(ours, *a))
    for found, want in zip(jax.tree.leaves(compiled(x, w)), wanted, strict=True):
        assert_allclose(found, want, rtol=1e-5)
    x[0, 0] = np.inf
    assert not np.isfinite(compiled(x, w)[0][0][1][:, :2]).any()


def test_a_discarded_matrix_that_has_no_factor():
    def f(a):
        solved = lax.linalg.triangular_solve(jnp.linalg.cholesky(a), a, lower=True)
        return jnp.where(a > 0, solved, 0).sum()

    assert_allclose(jax.jit(ours.grad(f))(np.float32([[[4]], [[-1]]])).ravel(), [0.25, 0])


def test_guards_use_a_quotient_once():
    """XLA ends a fusion at a quotient with several uses, and copies the whole sweep into each."""

    def tests_of_equality(step):
        gradient = ours.grad(lambda x: step(step(step(x))).sum())
        text = jax.jit(gradient).lower(POINTS).as_text()
        return re.findall(r"compare +EQ, (%\w+), (%\w+)", text)

    assert not tests_of_equality(lambda x: jnp.where(x > 1, bad(x), jnp.sin(x)))
    pairs = tests_of_equality(lambda x: jnp.where(x > 1, (bad(x) + jnp.log(x))[::-1], 1))
    assert pairs
    assert all(a != b for a, b in pairs)
