"""Log-sum-exp in JAX."""

import jax
import jax.numpy as jnp
from jax import Array


def primitives(x: Array) -> Array:
    shift = x.max()
    return shift + jnp.log(jnp.exp(x - shift).sum())


FORMULATIONS = {
    "gradient": {"primitives": jax.grad(primitives), "jax.nn": jax.grad(jax.nn.logsumexp)}
}
