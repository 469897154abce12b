"""What keeps a derivative as cheap as JAX's, and that it still discards what it must."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hlo_harness import assert_close, real, run
from jax import lax

import enzyme_mlir.jax as ours

X, W = real(16, 16), real(16, 16, seed=1)
KEPT = np.arange(16) % 3 > 0


def count(pattern, function, *args):
    return len(re.findall(pattern, jax.jit(function).lower(*args).as_text()))


def branches(function, *args):
    return count(r"stablehlo\.(case|if)\b", function, *args)


def hvp(api, f):
    return lambda x, *rest: api.jvp(lambda x: api.grad(f)(x, *rest), (x,), (jnp.ones_like(x),))


HIDE_NO_ROWS = {
    "custom rule": jax.nn.relu,
    "maximum": lambda y: jnp.maximum(y, 0).max(0),
    "both sides": lambda y: jax.nn.leaky_relu(jax.nn.elu(y))[1:],
    "triangle": lambda y: jnp.where(jnp.tril(jnp.ones((16, 16)))[None], y, -1e9),
    "gather": lambda y: jnp.take_along_axis(y, y.argmax(1, keepdims=True), 1),
    "variance": lambda y: y.var(0),
    "factor": jnp.linalg.cholesky,
}


@pytest.mark.parametrize("name", HIDE_NO_ROWS)
def test_a_product_needs_no_slow_path(name):
    assert not branches(hvp(ours, lambda w, x: jnp.sin(HIDE_NO_ROWS[name](x @ w)).sum()), W, X)


def test_nor_does_a_small_product_or_a_tangent():
    def masked(w, x):
        return jnp.where(x > 0.5, x @ w, 0) @ w

    gradient = ours.grad(lambda *a: masked(*a).sum())
    assert branches(gradient, W, X) == 1
    assert not branches(gradient, W[:4, :4], X[:4, :4])
    assert not branches(lambda *a: ours.jvp(masked, a, a), W, X)


@pytest.mark.parametrize(("width", "dtype"), [(2, np.float64), (96, np.float64), (2, np.float16)])
def test_rows_that_are_not_finite_are_discarded(width, dtype):
    def f(w, x):
        return (jnp.where(KEPT, jnp.tanh(x @ w / width), 0) ** 2).sum()

    def derivatives(api, w, x):
        each = api.vmap(lambda w: api.grad(f)(w, x))(jnp.stack([w, -w]))
        return api.grad(f)(w, x), api.hessian(f)(w, x), each

    w, x = real(width).astype(dtype), real(16, width).astype(dtype)
    want = run(partial(derivatives, jax), w, x.copy())
    x[0], x[3, 0] = np.nan, np.inf
    assert_close(run(partial(derivatives, ours), w, x), want, 1e-2 if dtype is np.float16 else 1e-8)


def chain(x):
    root = jnp.sqrt(x)
    return jnp.maximum(jnp.log(root) / root, -9) * jnp.abs(root**-3 - 9) + jax.nn.softplus(root)


def _twice_masked(x):
    return jnp.where(KEPT, jnp.where(x > 0.5, chain(x), jnp.log(x)), 0)


def _in_a_loop(x):
    return jnp.where(KEPT, lax.scan(lambda y, _: (jnp.sqrt(y * x) / x, None), x, length=2)[0], 0)


def _at_a_perfect_fit(x):
    """The adjoint passes through zero, but its own derivative does not."""
    found = jnp.where(KEPT, chain(x)[::-1][::-1], 0)
    return found - lax.stop_gradient(found)


CHAINS = {
    "known condition": lambda x: jnp.where(KEPT, chain(x), 1),
    "two conditions": _twice_masked,
    "behind a sum": lambda x: jnp.where(KEPT, chain(chain(x)[:, None] ** 2 + X).sum(1), 0),
    "behind a maximum": lambda x: jnp.where(KEPT, chain(x[:, None] * X).max(1), 0),
    "in a loop": _in_a_loop,
    "at a perfect fit": _at_a_perfect_fit,
}


@pytest.mark.parametrize("name", CHAINS)
def test_one_guard_serves_a_chain(name):
    def f(x):
        return (CHAINS[name](x) ** 2).sum()

    def derivatives(api, x):
        return hvp(api, f)(x), api.grad(lambda x: api.grad(f)(x) @ W[0])(x)

    x = real(16, seed=2)
    want = run(partial(derivatives, jax), x.copy())
    x[~KEPT] = [-1, 0, np.inf, np.nan, -np.inf, -0.0]
    assert_close(run(partial(derivatives, ours), x), want)


def test_a_chain_tests_one_derivative():
    def f(x):
        return jnp.where(KEPT, jnp.exp(jnp.sin(jnp.log(x) / jnp.sqrt(x)))[::-1], 0).sum()

    assert count("compare +EQ", ours.grad(f), X[0]) == 1


def test_slopes_come_from_results():
    def f(x):
        return (jnp.tanh(x) + lax.logistic(x) + jnp.exp(x)).sum()

    pattern = r"stablehlo\.(exponential|logistic|tanh)"
    assert count(pattern, ours.value_and_grad(f), X.astype(jnp.bfloat16)) == 3


@pytest.mark.parametrize("left_side", [False, True])
def test_lanes_are_more_columns_for_lapack(left_side):
    a = real(2, 3, 3) + np.eye(3)
    solve = partial(lax.linalg.triangular_solve, a, left_side=left_side, transpose_a=left_side)
    b = real(5, 2, 3, 4) if left_side else real(5, 2, 4, 3)
    assert count(r"trsm.*\(tensor<2x3x3xf64>", ours.vmap(solve), b) == 1
    assert_close(run(ours.vmap(solve), b), run(jax.vmap(solve), b))


def test_the_guard_of_a_rule_gives_its_primal_no_lanes():
    def f(api, x):
        return api.jacfwd(lambda x: jnp.diag(jnp.linalg.cholesky(jnp.diag(jnp.maximum(x, 0)))))(x)

    assert_close(run(partial(f, ours), X[0, :3]), run(partial(f, jax), X[0, :3]))


def test_the_start_of_a_window_stays_a_constant_in_a_loop():
    def f(u):
        return lax.fori_loop(0, 3, lambda _, u: u.at[1:-1, 1:-1].add(u[2:, 2:]), u).sum()

    compiled = jax.jit(ours.grad(f)).lower(W).compile()
    assert not re.search(r"s(32|64)\[2\]", compiled.as_text())
    assert_close(compiled(W), run(jax.grad(f), W))


def test_a_loop_is_repaired_as_a_whole():
    def f(w, xs):
        def step(h, x):
            return jnp.where(KEPT[:, None], jnp.tanh((h + x) @ w / 16), h), None

        return (lax.scan(step, X, xs)[0] ** 2).sum()

    xs, gradient = real(3, 16, 16), jax.jit(ours.grad(f))
    want = run(jax.grad(f), W, xs.copy())
    first_loop = gradient.lower(W, xs).as_text().split("stablehlo.case")[0]
    assert first_loop.count("stablehlo.while") == 2
    assert_close(gradient(W, xs), want)
    xs[1, ~KEPT] = np.nan
    assert_close(gradient(W, xs), want)
