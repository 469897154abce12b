"""Python functions as traced functions of flat arrays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
from jax.interpreters import mlir

from enzyme_mlir.errors import Error

Aval = Any
"""JAX's description of an array: its shape, dtype and sharding."""


@dataclass(frozen=True, eq=False)
class Traced:
    """A function of arrays that refers to no others."""

    call: Callable[..., Sequence[Any]]
    inputs: Sequence[Aval]
    outputs: Sequence[Aval]


def trace(function: Callable[..., Any], arguments: Sequence[Any]) -> tuple[Traced, list[Any], Any]:
    """Return the traced function, the arrays that it captured, and the structure of its result.

    The captured arrays become its first inputs.
    """
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    jaxpr, captured = closed.jaxpr, list(closed.consts)
    if effects := list(mlir.lowerable_effects.filter_in(closed.effects)):
        raise Error(f"cannot transform a function with side effects: {effects[0]}")
    count = len(captured)

    def call(*given: Any) -> Sequence[Any]:
        return jax.core.eval_jaxpr(jaxpr, given[:count], *given[count:])

    inputs = [*map(jax.typeof, captured), *closed.in_avals]
    return Traced(call, inputs, closed.out_avals), captured, jax.tree.structure(shapes)


def is_inexact(aval: Aval) -> bool:
    return bool(jnp.issubdtype(aval.dtype, jnp.inexact))


def is_complex(aval: Aval) -> bool:
    return bool(jnp.issubdtype(aval.dtype, jnp.complexfloating))


def conjugate(x: Any) -> Any:
    """Turn a cotangent of JAX's into an adjoint of ours, or back."""
    return jnp.conj(x) if is_complex(jax.typeof(x)) else x


def no_tangent(shape: Sequence[int]) -> Any:
    """Return what JAX takes for the derivative of integers."""
    return np.zeros(shape, jax.dtypes.float0)


def with_lanes(aval: Aval, count: int) -> Aval:
    return jax.extend.core.unmapped_aval(count, 0, aval)


def inexact_positions(avals: Sequence[Aval]) -> list[int]:
    return [position for position, aval in enumerate(avals) if is_inexact(aval)]


def replaced(values: Sequence[Any], positions: Sequence[int], others: Sequence[Any]) -> list[Any]:
    """Return `values` with `others` at these positions."""
    found = dict(zip(positions, others, strict=True))
    return [found.get(position, value) for position, value in enumerate(values)]
