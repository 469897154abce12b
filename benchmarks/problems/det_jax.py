"""Expansion in minors in JAX, a level of the recursion at a time. It too makes all n! terms.

Building each level's minors, by slices or by selects, is slower than gathering their entries.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


def _gather(rows: Array, columns: np.ndarray) -> Array:
    """The determinants of `rows` in each column of `columns`, which is known when compiling."""
    n = len(columns)
    if n == 1:
        return rows[0][columns[0]]
    smaller = np.concatenate([np.delete(columns, j, axis=0) for j in range(n)], axis=1)
    cofactors = _gather(rows[1:], smaller).reshape(n, -1)
    return jnp.sum((-1.0) ** np.arange(n)[:, None] * rows[0][columns] * cofactors, axis=0)


def _determinant(a: Array) -> Array:
    return _gather(a, np.arange(len(a), dtype=np.int32)[:, None])[0]


FORMULATIONS = {"gradient": {"gathered entries": jax.grad(_determinant)}}
