"""Per-example gradients in JAX. Broadcast products and sums are slower than `@`."""

import jax
import jax.numpy as jnp
from jax import Array


def _loss(w1: Array, b1: Array, w2: Array, b2: Array, x: Array, y: Array) -> Array:
    return 0.5 * jnp.sum((w2 @ jnp.tanh(w1 @ x + b1) + b2 - y) ** 2)


_gradients = jax.vmap(jax.grad(_loss, (0, 1, 2, 3)), (None, None, None, None, 0, 0))
FORMULATIONS = {"gradients": {"vmap of grad": _gradients}}
