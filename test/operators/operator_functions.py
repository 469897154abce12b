"""The functions of functions.mlir: compiled, and again in JAX."""

from functools import cache
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import enzyme_mlir


@cache
def program():
    return enzyme_mlir.compile(Path(__file__).with_name("Inputs") / "functions.mlir")


@cache
def prepared(operator, name, **options):
    return getattr(enzyme_mlir, operator)(program()[name], **options)


def random(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).uniform(0.3, 1.2, shape)


def in_jax(function, *arguments):
    with jax.enable_x64():
        return jax.tree.map(np.asarray, jax.jit(function)(*arguments))


def assert_agrees(found, expected):
    """Compare numbers, shapes and the nesting of tuples."""
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert np.shape(ours) == np.shape(theirs)
        np.testing.assert_allclose(ours, theirs, rtol=1e-11, atol=1e-12)


def rosenbrock(x, k):
    return jnp.sum(k * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def layer(w, x):
    return jnp.sum(jnp.tanh(w @ x))


def clobber(x, scratch):
    return jnp.sum(jnp.sin(jnp.cumprod(x)) ** 2)


def wave(t, x):
    return jnp.sin(t * x), t * t


def in_place(y, x, t):
    i = np.arange(1, len(y))
    return y.at[1:].set(jnp.exp(t * x[i % len(x)]) * x[(i + 1) % len(x)])


def step(u, dt):
    return u + dt * u**2
