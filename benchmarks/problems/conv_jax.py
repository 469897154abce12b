"""A convolution layer's gradient in JAX: XLA's convolution in two layouts, and nine products."""

import jax
import jax.numpy as jnp
from jax import Array, lax


def _channels_first(x: Array, w: Array) -> Array:
    return 0.5 * jnp.sum(lax.conv(x, w, (1, 1), "SAME") ** 2)


def _channels_last(x: Array, w: Array) -> Array:
    x, w = x.transpose(0, 2, 3, 1), w.transpose(2, 3, 1, 0)
    y = lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
    return 0.5 * jnp.sum(y**2)


def _products(x: Array, w: Array) -> Array:
    x = jnp.pad(x.transpose(0, 2, 3, 1), [(0, 0), (1, 1), (1, 1), (0, 0)])
    y = sum(x[:, i : i + 32, j : j + 32] @ w[:, :, i, j].T for i in range(3) for j in range(3))
    return 0.5 * jnp.sum(y**2)


FORMULATIONS = {
    "gradient": {
        "channels first": jax.grad(_channels_first, (0, 1)),
        "channels last": jax.grad(_channels_last, (0, 1)),
        "a product for each tap": jax.grad(_products, (0, 1)),
    }
}
