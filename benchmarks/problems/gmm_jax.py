"""The Gaussian mixture in JAX. A `lax.map` over the components is slower."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.nn import logsumexp


def batched_product(factors: Array, mu: Array, x: Array) -> Array:
    return jnp.sum(jnp.einsum("krc,knc->knr", factors, x - mu[:, None]) ** 2, axis=2)


def one_product(factors: Array, mu: Array, x: Array) -> Array:
    """Q x - Q mu, with the rows of all factors in one matrix and the points innermost."""
    y = (factors.reshape(-1, x.shape[1]) @ x.T).reshape(*mu.shape, -1)
    return jnp.sum((y - factors @ mu[:, :, None]) ** 2, axis=1)


def _posterior(
    norms: Callable[..., Array], alpha: Array, mu: Array, q: Array, lower: Array, x: Array
) -> Array:
    columns, rows = np.triu_indices(x.shape[1], 1)
    factors = (jnp.exp(q)[:, None] * np.eye(x.shape[1])).at[:, rows, columns].set(lower)
    scores = (alpha + q.sum(axis=1))[:, None] - 0.5 * norms(factors, mu, x)
    return logsumexp(scores, axis=0).sum() - len(x) * logsumexp(alpha) - 0.5 * jnp.sum(factors**2)


FORMULATIONS = {
    "gradient": {
        f.__name__: jax.grad(partial(_posterior, f), (0, 1, 2, 3))
        for f in (batched_product, one_product)
    }
}
