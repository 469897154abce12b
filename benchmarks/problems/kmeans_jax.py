"""Newton's direction for k-means in JAX. Distances by a broadcast difference are slower."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array


def _distances(centroids: Array, points: Array) -> Array:
    """The squared distances, less each point's squared norm, by a matrix product."""
    return jnp.sum(centroids**2, axis=1) - 2 * points @ centroids.T


def product(centroids: Array, points: Array) -> Array:
    return _distances(centroids, points).min(axis=1).sum() + jnp.sum(points**2)


def nearest(centroids: Array, points: Array) -> Array:
    """Only the distance to the nearest centroid is differentiated."""
    return jnp.sum((points - centroids[_distances(centroids, points).argmin(axis=1)]) ** 2)


def _direction(cost: Callable[..., Array], centroids: Array, points: Array) -> Array:
    gradient = partial(jax.grad(cost), points=points)
    slope, diagonal = jax.jvp(gradient, (centroids,), (jnp.ones_like(centroids),))
    return slope / diagonal


FORMULATIONS = {"direction": {f.__name__: partial(_direction, f) for f in (product, nearest)}}
