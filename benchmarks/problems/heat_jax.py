"""The heat stencil in JAX. An update with `.at[].set` is slower, and so is a convolution."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.problems.heat import RATE


def _change(u: Array) -> Array:
    around = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
    return RATE * (around - 4 * u[1:-1, 1:-1])


def padded(u: Array) -> Array:
    return u + jnp.pad(_change(u), 1)


def masked(u: Array) -> Array:
    return u + jnp.pad(jnp.ones((len(u) - 2,) * 2), 1) * _change(jnp.pad(u, 1))


def _loss(step: Callable[[Array], Array], initial: Array, target: Array, steps: int) -> Array:
    final = jax.lax.fori_loop(0, steps, lambda _, u: step(u), initial)
    return 0.5 * jnp.sum((final - target) ** 2)


FORMULATIONS = {"gradient": {f.__name__: jax.grad(partial(_loss, f)) for f in (padded, masked)}}
