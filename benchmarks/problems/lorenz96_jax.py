"""The Jacobian of Lorenz-96 in JAX.

Shifts by slices or by matrix products are no faster, and `jax.checkpoint` on a step is no help.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.problems.lorenz96 import FORCING, STATES, STEP


def rolled(x: Array) -> Array:
    return (jnp.roll(x, -1) - jnp.roll(x, 2)) * jnp.roll(x, 1) - x + FORCING


def gathered(x: Array) -> Array:
    i = np.arange(STATES)
    return (x[(i + 1) % STATES] - x[i - 2]) * x[i - 1] - x + FORCING


def _integrate(rates: Callable[[Array], Array], x0: Array, steps: int) -> Array:
    def step(_: Array, x: Array) -> Array:
        k1 = rates(x)
        k2 = rates(x + STEP / 2 * k1)
        k3 = rates(x + STEP / 2 * k2)
        k4 = rates(x + STEP * k3)
        return x + STEP / 6 * (k1 + 2 * (k2 + k3) + k4)

    return jax.lax.fori_loop(0, steps, step, x0)


def _columns(rates: Callable[[Array], Array], x0: Array, steps: int) -> Array:
    return jax.jacfwd(partial(_integrate, rates))(x0, steps).T


FORMULATIONS = {
    "forward8": {f.__name__: partial(_columns, f) for f in (rolled, gathered)},
    "reverse8": {f.__name__: jax.jacrev(partial(_integrate, f)) for f in (rolled, gathered)},
}
