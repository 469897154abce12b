"""Batching and pass pipelines for JAX functions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any

import jax
import jax.extend.core
import jax.numpy as jnp
from jax.interpreters import batching

from enzyme_mlir.jax import tracing
from enzyme_mlir.jax.lowering import Counterpart, Request, request_p
from enzyme_mlir.jax.tracing import Aval, Traced
from enzyme_mlir.passes.syntax import parse_pipeline

Function = Callable[..., Any]


def _axes(what: str, prefix: Any, tree: Any) -> list[int | None]:
    """Return the axis of each leaf of `tree`, from axes that may stand for whole subtrees."""
    axes, structure = jax.tree.flatten(prefix, is_leaf=lambda axis: axis is None)
    if not all(axis is None or isinstance(axis, int) for axis in axes):
        raise TypeError(f"{what} must hold only integers and None, not {prefix}")
    try:
        parts = structure.flatten_up_to(tree)
    except ValueError as error:
        raise ValueError(f"{what} must be a tree prefix of the values: {error}") from None
    return [axis for axis, part in zip(axes, parts, strict=True) for _ in jax.tree.leaves(part)]


def _request(function: Traced, outputs: Sequence[Aval], size: int, is_vmap: bool) -> Request:
    """All the inputs have lanes but those that were captured."""
    lanes = (None,) * function.captured + (0,) * (len(function.inputs) - function.captured)
    in_jax = Counterpart(function.call, function.call, lambda f: jax.vmap(f, lanes, 0, None, size))
    shape = {"batch_shape": f"array<i64: {size}>"}
    return Request(function, outputs, in_jax, "enzyme.batch", shape, is_vmap=is_vmap)


def in_one_lane(fun: Function, operands: Sequence[Any]) -> Any:
    """Return `fun(*operands)`, computed as the only lane of a batch."""
    function, captured, tree = tracing.trace(fun, operands)
    outputs = [tracing.with_lanes(aval, 1) for aval in function.outputs]
    request = _request(function, outputs, 1, is_vmap=False)
    results = request_p.bind(*captured, *(x[None] for x in operands), request=request)
    return tree.unflatten([x[0] for x in results])


def vmap(
    fun: Function,
    in_axes: Any = 0,
    out_axes: Any = 0,
    axis_name: Any = None,
    axis_size: int | None = None,
    spmd_axis_name: Any = None,
    sum_match: bool = False,
) -> Function:
    """Return a function that maps `fun` over an axis of its arguments, by `enzyme.batch`."""
    if axis_name is not None or spmd_axis_name is not None or sum_match:
        raise NotImplementedError("axis_name, spmd_axis_name and sum_match need jax.vmap")
    in_axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes

    @wraps(fun)
    def mapped(*args: Any, **kwargs: Any) -> Any:
        leaves, tree = jax.tree.flatten((args, kwargs))
        axes = _axes("in_axes", (in_axes, 0), (args, kwargs))
        positions = [position for position, axis in enumerate(axes) if axis is not None]
        stacks = [
            jnp.moveaxis(x, axis, 0)
            for x, axis in zip(leaves, axes, strict=True)
            if axis is not None
        ]
        sizes = {x for x in (*map(len, stacks), axis_size) if x is not None}
        if len(sizes) != 1:
            raise ValueError(f"vmap needs one size for the mapped axis, but got {sizes or 'none'}")
        (size,) = sizes

        def call(*elements: Any) -> Any:
            own, named = tree.unflatten(tracing.replaced(leaves, positions, elements))
            return fun(*own, **named)

        elements = [jax.extend.core.mapped_aval(size, 0, jax.typeof(stack)) for stack in stacks]
        function, captured, out_tree = tracing.trace(call, elements)
        places = _axes("out_axes", out_axes, out_tree.unflatten(function.outputs))
        pairs = zip(function.outputs, places, strict=True)
        outputs = [aval if axis is None else tracing.with_lanes(aval, size) for aval, axis in pairs]
        request = _request(function, outputs, size, is_vmap=True)
        results = zip(request_p.bind(*captured, *stacks, request=request), places, strict=True)
        return out_tree.unflatten([jnp.moveaxis(x, 0, axis) if axis else x for x, axis in results])

    return mapped


def _batch(_: Any, operands: Any, axes: Any, *, request: Request) -> tuple[Any, list[int | None]]:
    """Under `jax.vmap`, a request gets an `enzyme.batch` around it."""
    apply = partial(request_p.bind, request=request)
    if all(axis is None for axis in axes):
        return apply(*operands), [None] * len(request.outputs)
    return vmap(apply, tuple(axes))(*operands), [0] * len(request.outputs)


batching.fancy_primitive_batchers[request_p] = _batch


def apply_passes(fun: Function, pipeline: str) -> Function:
    """Return `fun` with a pipeline, written as for `--pass-pipeline`, run on its StableHLO."""
    parse_pipeline(pipeline)

    @wraps(fun)
    def transformed(*args: Any, **kwargs: Any) -> Any:
        leaves, tree = jax.tree.flatten((args, kwargs))

        def call(*given: Any) -> Any:
            own, named = tree.unflatten(given)
            return fun(*own, **named)

        function, captured, out_tree = tracing.trace(call, leaves)
        counterpart = Counterpart(function.call, function.call)
        request = Request(function, function.outputs, counterpart, pipeline=pipeline)
        return out_tree.unflatten(request_p.bind(*captured, *leaves, request=request))

    return transformed
