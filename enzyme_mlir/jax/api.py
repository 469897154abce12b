"""The public functions.

Each stages its function as one piece of `Code`, and has its namesake in JAX call that. So the
pytrees, options and type checks are JAX's, and the only rules that JAX meets are our transforms.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any

import jax
import jax.numpy as jnp

from enzyme_mlir.jax.code import Purpose
from enzyme_mlir.jax.staging import staged
from enzyme_mlir.jax.transforms.transformations import after_pipeline
from enzyme_mlir.passes.syntax import parse_pipeline

Function = Callable[..., Any]
Argnums = int | Sequence[int]


def grad(
    fun: Function,
    argnums: Argnums = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    reduce_axes: Sequence[Any] = (),
) -> Any:
    """Return a function that gives the gradient of the scalar function `fun`."""
    function = staged(fun, has_aux, purpose=Purpose.GRADIENT)
    return jax.grad(function, argnums, has_aux, holomorphic, allow_int, reduce_axes)


def value_and_grad(
    fun: Function,
    argnums: Argnums = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    reduce_axes: Sequence[Any] = (),
) -> Any:
    """Return a function that gives the value of the scalar function `fun`, and its gradient."""
    options = argnums, has_aux, holomorphic, allow_int, reduce_axes
    return jax.value_and_grad(staged(fun, has_aux), *options)


def jvp(
    fun: Function, primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False
) -> Any:
    """Return `fun(*primals)`, and its derivative in the direction `tangents`."""
    return jax.jvp(staged(fun, has_aux), primals, tangents, has_aux)


def linearize(fun: Function, *primals: Any, has_aux: bool = False, **options: Any) -> Any:
    """Return `fun(*primals)`, and a function from tangents of `primals` to its own."""
    return jax.linearize(staged(fun, has_aux), *primals, has_aux=has_aux, **options)


def vjp(fun: Function, *primals: Any, has_aux: bool = False, **options: Any) -> Any:
    """Return `fun(*primals)`, and a function from its cotangents to those of `primals`."""
    function = staged(fun, has_aux, purpose=Purpose.PULLBACK)
    return jax.vjp(function, *primals, has_aux=has_aux, **options)


def jacfwd(
    fun: Function, argnums: Argnums = 0, has_aux: bool = False, holomorphic: bool = False
) -> Any:
    """Return the Jacobian of `fun`, as one forward pass with a lane for each input."""
    return jax.jacfwd(staged(fun, has_aux), argnums, has_aux, holomorphic)


def jacrev(
    fun: Function,
    argnums: Argnums = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
) -> Any:
    """Return the Jacobian of `fun`, as one reverse pass with a lane for each output."""
    function = staged(fun, has_aux, purpose=Purpose.GRADIENT)
    return jax.jacrev(function, argnums, has_aux, holomorphic, allow_int)


def hessian(
    fun: Function, argnums: Argnums = 0, has_aux: bool = False, holomorphic: bool = False
) -> Any:
    """Return the Hessian of `fun`, by forward over reverse mode."""
    return jacfwd(jacrev(fun, argnums, has_aux, holomorphic), argnums, has_aux, holomorphic)


def vmap(
    fun: Function,
    in_axes: Any = 0,
    out_axes: Any = 0,
    axis_name: Any = None,
    axis_size: int | None = None,
    spmd_axis_name: Any = None,
    sum_match: bool = False,
) -> Any:
    """Return a function that maps `fun` over an axis of its arguments."""
    options = in_axes, out_axes, axis_name, axis_size, spmd_axis_name, sum_match
    return jax.vmap(staged(fun), *options)


def apply_passes(fun: Function, pipeline: str) -> Function:
    """Return `fun` with a pipeline, written as for `--pass-pipeline`, run on its StableHLO."""
    parse_pipeline(pipeline)
    changed = staged(fun, change=partial(after_pipeline, pipeline=pipeline))

    @wraps(fun, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = jax.tree.map(jnp.asarray, (args, kwargs))  # Else Python would compute.
        return changed(*args, **kwargs)

    return call
