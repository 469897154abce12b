"""Custom rules that close over traced values, which JAX allows when it runs eagerly."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hlo_harness import assert_close, real, run
from jax import lax
from jax.custom_derivatives import linear_call
from jax.experimental import io_callback

import enzyme_mlir.jax as ours
from enzyme_mlir import Error

X = real(3)


def by_jvp(x, c):
    f = jax.custom_jvp(lambda v: c * jnp.sin(v))
    f.defjvp(lambda vs, ts: (f(*vs), 2 * c * f(*vs) * ts[0]))
    return f(x)


def by_fwd(x, c):
    f = jax.custom_vjp(lambda v: c * jnp.sin(v))
    f.defvjp(lambda v: (f(v), c * f(v)), lambda slope, seed: (3 * slope * seed,))
    return f(x)


def by_bwd(x, c):
    f = jax.custom_vjp(jnp.sin)
    f.defvjp(lambda v: (f(v), v), lambda v, seed: (c * v * seed,))
    return f(x)


def by_transpose(x, c):
    return linear_call(lambda _, v: c * v, lambda _, v: 5 * c * v, (), x * x)


def agree(recipe):
    with jax.disable_jit():
        want = recipe(jax, jnp.array(0.4), jnp.array(1.3))
    assert_close(run(lambda *given: recipe(ours, *given), 0.4, 1.3), want)


@pytest.mark.parametrize("ruled", [by_jvp, by_fwd, by_bwd, by_transpose])
def test_values_that_the_function_computes(ruled):
    def f(x, y):
        c = jnp.exp(lax.stop_gradient(x)) * y + jnp.floor(x + 2) + jnp.arange(3.0).sum()

        def step(carry, _):
            return lax.cond(carry != 0, jax.jit(lambda v: ruled(v, c) / 9), jnp.cos, carry), None

        return ruled(x, y) + lax.scan(step, x, length=2)[0]

    def stopped(x, y):
        return ruled(x, lax.stop_gradient(x) * y)

    agree(lambda api, x, y: (api.grad(f)(x, y), api.grad(api.grad(stopped))(x, y)))


@pytest.mark.parametrize("ruled", [by_jvp, by_fwd])
def test_values_that_a_vmap_inside_maps(ruled):
    def recipe(api, x, y):
        def f(vmap, x):
            def row(a, b):
                return vmap(lambda p, q: ruled(p, b) + ruled(p, b * q * y))(a * X, X) + ruled(x, b)

            return vmap(row)(x * X, y * X).sum()

        second = api.grad(api.grad(f, 1), 1)
        return second(jax.vmap, x), second(api.vmap, x), jax.grad(f, 1)(api.vmap, x)

    agree(recipe)


def test_values_of_the_transformations_outside():
    def recipe(api, x, y):
        slope = api.grad(lambda x, y: by_jvp(x, y) + by_bwd(x, 2 * y))
        return (
            api.vmap(slope)(x * X, y * X),
            lax.scan(lambda carry, row: (slope(carry, row), None), x, X)[0],
            api.grad(lambda y: api.grad(by_bwd)(x, jnp.exp(y)))(y),
        )

    agree(recipe)


def test_a_derivative_inside_a_rule_keeps_what_is_outside_that():
    def f(api, x, y):
        outer = jax.custom_jvp(jnp.sin)
        outer.defjvp(lambda vs, ts: (jnp.sin(*vs), api.grad(by_bwd)(*vs, y) * ts[0]))
        return api.grad(outer)(x)

    agree(lambda api, x, y: (jax.grad(f, 2)(api, x, y), jax.vmap(partial(f, api, x))(y * X)))


def test_a_batching_rule_closes_over_a_computed_value():
    def f(x, y):
        c, shifted = jnp.exp(y), jax.custom_batching.custom_vmap(jnp.sin)
        shifted.def_vmap(lambda size, _, xs: (xs + c, True))
        return shifted(x)

    agree(lambda api, x, y: api.vmap(f, (0, None))(x * X, y))


def test_each_eager_call_has_its_own_values():
    slope = ours.grad(lambda x, y: by_bwd(x, jnp.exp(y)))
    found = [slope(1.0, jnp.array(y)) for y in (0.0, 1.0)]
    np.testing.assert_allclose(found, np.exp([0, 1]))


def read_back(x):
    ref = jax.new_ref(1.0)
    ref[...] = lax.stop_gradient(x)
    return by_bwd(x, ref[...])


def called_back(x):
    return by_bwd(x, io_callback(lambda: np.float64(2), x))


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: by_jvp(x, x), "does not cover"),
        (lambda x: by_fwd(x, x), "closed-over"),
        (lambda y: ours.grad(by_jvp)(1.0, jnp.exp(y)), "does not cover"),
        (lambda x: lax.scan(lambda a, b: (by_jvp(a, b), None), x, X)[0], "inside a loop"),
        (lambda x: ours.vmap(by_bwd)(x * X, X).sum(), "a vmap"),
        (lambda x: jax.jit(by_bwd)(x, 2.0), "a jit"),
        (read_back, "a Ref"),
        (called_back, "io_callback"),
        (lambda x: jax.grad(jax.jit(lambda v: by_bwd(v, x)))(1.0), "a rule in it"),
    ],
)
def test_refusal(function, words):
    with pytest.raises(Error, match=words) as caught:
        ours.grad(function)(0.5)
    assert caught.value.position.file == __file__


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="this JAX has no such path")
def test_the_newer_custom_jvp_is_fenced_too(request):
    request.addfinalizer(partial(jax.config.update, "jax_custom_jvp3", jax.config.jax_custom_jvp3))
    jax.config.update("jax_custom_jvp3", True)
    with pytest.raises(Error, match="does not cover"):
        ours.grad(lambda y: ours.grad(by_jvp)(1.0, jnp.exp(y)))(0.5)
