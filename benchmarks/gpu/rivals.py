"""The timed cases in JAX. Each takes the arguments of ours, and gives the same results."""

import jax
import jax.numpy as jnp


def _rates(x):
    return (jnp.roll(x, -1) - jnp.roll(x, 2)) * jnp.roll(x, 1) - x + 8


def _step(_, x, h=1e-4):
    k1 = _rates(x)
    k2 = _rates(x + h / 2 * k1)
    k3 = _rates(x + h / 2 * k2)
    return x + h / 6 * (k1 + 2 * (k2 + k3) + _rates(x + h * k3))


def _lorenz96(states, directions, steps):
    jacobians = jax.vmap(jax.jacfwd(lambda x: jax.lax.fori_loop(0, steps, _step, x)))(states)
    return [jacobians.swapaxes(1, 2).reshape(-1, *directions.shape)]


def _reprojection(camera, point, weight, feature):
    rotation, centre, focal, principal, k1, k2 = jnp.split(camera, [3, 6, 7, 9, 10])
    v, square = point - centre, rotation @ rotation
    turns = square > 0
    angle = jnp.sqrt(jnp.where(turns, square, 1))
    across = jnp.cross(rotation, v)
    seen = v + jnp.where(turns, jnp.sin(angle) / angle, 1) * across
    seen += jnp.where(turns, (1 - jnp.cos(angle)) / angle**2, 0) * jnp.cross(rotation, across)
    plane = seen[:2] / seen[2]
    r2 = jnp.sum(plane**2)
    return weight * (focal * (1 + k1 * r2 + k2 * r2**2) * plane + principal - feature)


def _ba(cameras, points, c, p, weights, features):
    block = jax.vmap(jax.jacrev(_reprojection, (0, 1, 2)))
    return [*block(cameras[c], points[p], weights, features), -2 * weights]


RIVALS = {"lorenz96": jax.jit(_lorenz96, static_argnums=2), "ba": jax.jit(_ba)}
