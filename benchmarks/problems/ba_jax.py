"""The Jacobian of bundle adjustment in JAX.

Forward mode is slower, and so is writing the 3-vectors as arrays. Chunks by `lax.map` gain nothing.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array


def _reprojection(
    camera: Sequence[Array], point: Sequence[Array], weight: Array, feature: Array
) -> Array:
    """Every component is an array of its own, so that XLA sees only elementwise ops."""
    r, v = camera[:3], [point[i] - camera[3 + i] for i in range(3)]
    square = sum(x * x for x in r)
    turns = square != 0
    angle = jnp.sqrt(jnp.where(turns, square, 1))
    cos, sinc = jnp.where(turns, jnp.cos(angle), 1), jnp.where(turns, jnp.sin(angle) / angle, 1)
    lift = sum(r[i] * v[i] for i in range(3)) * (1 - cos) / angle**2
    x, y, z = (
        cos * v[i] + sinc * (r[i - 2] * v[i - 1] - r[i - 1] * v[i - 2]) + lift * r[i]
        for i in range(3)
    )
    plane = x / z, y / z
    r2 = plane[0] ** 2 + plane[1] ** 2
    zoom = camera[6] * (1 + (camera[9] + camera[10] * r2) * r2)
    return jnp.stack([weight * (zoom * plane[i] + camera[7 + i] - feature[i]) for i in range(2)])


def _block(camera: Array, point: Array, weight: Array, feature: Array) -> Sequence[Array]:
    rows = jax.jacrev(_reprojection, (0, 1, 2))
    dcamera, dpoint, dweight = rows([*camera], [*point], weight, feature)
    return jnp.stack(dcamera, axis=1), jnp.stack(dpoint, axis=1), dweight


def _jacobian(
    cameras: Array, points: Array, c: Array, p: Array, weights: Array, features: Array
) -> Sequence[Array]:
    blocks = jax.vmap(_block)(cameras[c], points[p], weights, features)
    return *blocks, jax.vmap(jax.grad(lambda weight: 1 - weight**2))(weights)


FORMULATIONS = {"jacobian": {"vmap of jacrev": _jacobian}}
