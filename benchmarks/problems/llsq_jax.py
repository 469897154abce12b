"""The least-squares fit in JAX, by Horner's rule. A matrix of powers is slower, however made."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array


def _loss(x: Array, t: Array, unroll: int) -> Array:
    return 0.5 * jnp.sum((jnp.sign(t) - jnp.polyval(x[::-1], t, unroll=unroll)) ** 2)


FORMULATIONS = {
    "gradient": {f"unrolled by {n}": jax.grad(partial(_loss, unroll=n)) for n in (1, 4, 8, 16)}
}
