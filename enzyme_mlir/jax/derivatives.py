"""Derivatives with the signatures, pytrees and conventions of JAX's."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from copy import copy
from functools import wraps
from itertools import accumulate
from math import prod
from typing import Any

import jax
import jax.numpy as jnp

from enzyme_mlir.jax import rules, tracing
from enzyme_mlir.jax.lowering import reaches
from enzyme_mlir.jax.mapping import in_one_lane
from enzyme_mlir.jax.traced_problem import Problem
from enzyme_mlir.jax.tracing import Aval, inexact_positions, is_complex, is_inexact

Function = Callable[..., Any]
Argnums = int | Sequence[int]


def _select(
    fun: Function, argnums: Argnums, args: Sequence[Any], kwargs: Any, has_aux: bool
) -> Problem:
    """Return `fun` as a function of the arguments at `argnums`. The others may be any objects."""
    many = isinstance(argnums, Sequence)
    numbers = list(map(operator.index, argnums if isinstance(argnums, Sequence) else [argnums]))
    if not all(-len(args) <= number < len(args) for number in numbers):
        raise TypeError(
            f"argnums={argnums} does not fit a call with {len(args)} positional arguments"
        )
    positions = [number % len(args) for number in numbers]
    if len(set(positions)) < len(positions):
        raise ValueError(f"argnums={argnums} names an argument twice")

    def call(chosen: Any) -> Any:
        return fun(*tracing.replaced(args, positions, chosen if many else [chosen]), **kwargs)

    chosen = tuple(args[position] for position in positions)
    return Problem(call, chosen if many else chosen[0], has_aux)


def _require(
    what: str, avals: Sequence[Aval], holomorphic: bool, real: bool, allow_int: bool = False
) -> None:
    for aval in avals:
        if holomorphic and not is_complex(aval):
            raise TypeError(f"with holomorphic=True, {what} must be complex, not {aval.dtype}")
        if not holomorphic and real and is_complex(aval):
            raise TypeError(f"{what} must be real, not {aval.dtype}, unless holomorphic=True")
        if not is_inexact(aval) and not allow_int:
            raise TypeError(f"{what} must be real or complex, not {aval.dtype}")


def _like(what: str, given: Any, tree: Any, avals: Sequence[Aval]) -> list[Any]:
    """Return the leaves of tangents or cotangents, which must match the values they belong to."""
    leaves, found = jax.tree.flatten(given)
    if found != tree:
        raise TypeError(f"the {what}s have the structure {found}, but their values have {tree}")
    for position in inexact_positions(avals):
        own, wanted = jax.typeof(leaves[position]), avals[position]
        if own.shape != wanted.shape:
            raise ValueError(
                f"a {what} has the shape {own.shape}, but its value has {wanted.shape}"
            )
        if own.dtype != wanted.dtype:
            raise TypeError(f"a {what} has the dtype {own.dtype}, but its value has {wanted.dtype}")
    return leaves


def _refuse_reduce_axes(reduce_axes: Sequence[Any]) -> None:
    if reduce_axes:
        raise NotImplementedError("reduce_axes is not supported, as in JAX")


def value_and_grad(
    fun: Function,
    argnums: Argnums = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    reduce_axes: Sequence[Any] = (),
) -> Function:
    """Return a function that gives the value of the scalar function `fun`, and its gradient."""
    _refuse_reduce_axes(reduce_axes)

    @wraps(fun)
    def both(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        problem = _select(fun, argnums, args, kwargs, has_aux)
        if problem.out_tree != jax.tree.structure(0) or problem.outputs[0].shape:
            found = problem.out_tree.unflatten(problem.outputs)
            raise TypeError(f"a gradient needs a function with one scalar result, not {found}")
        _require("the arguments", problem.inputs, holomorphic, False, allow_int)
        _require("the result", problem.outputs, holomorphic, True)
        results, gradients = problem.reverse([jnp.ones((), problem.outputs[0].dtype)])
        value, aux = problem.unflatten(results)
        return (value, aux) if has_aux else value, problem.in_tree.unflatten(gradients)

    return both


def grad(
    fun: Function,
    argnums: Argnums = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    reduce_axes: Sequence[Any] = (),
) -> Function:
    """Return a function that gives the gradient of the scalar function `fun`."""
    both = value_and_grad(fun, argnums, has_aux, holomorphic, allow_int, reduce_axes)

    @wraps(fun)
    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, gradients = both(*args, **kwargs)
        return (gradients, value[1]) if has_aux else gradients

    return gradient


def jvp(
    fun: Function, primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False
) -> tuple[Any, ...]:
    """Return `fun(*primals)`, and its derivative in the direction `tangents`."""
    if not isinstance(primals, (tuple, list)) or not isinstance(tangents, (tuple, list)):
        raise TypeError("the primals and the tangents must each be a tuple or a list")
    problem = Problem(lambda args: fun(*args), tuple(primals), has_aux)
    results, shadows = problem.forward(
        _like("tangent", tuple(tangents), problem.in_tree, problem.inputs)
    )
    value, aux = problem.unflatten(results)
    return (value, problem.out_tree.unflatten(shadows), aux)[: 2 + has_aux]


def vjp(
    fun: Function, *primals: Any, has_aux: bool = False, reduce_axes: Sequence[Any] = ()
) -> tuple[Any, ...]:
    """Return `fun(*primals)`, and a function from its cotangents to those of `primals`.

    That function keeps only the primals, and runs `fun` again.
    """
    _refuse_reduce_axes(reduce_axes)
    problem = Problem(lambda args: fun(*args), primals, has_aux)
    value, aux = problem.unflatten(problem.results())
    operands, problem.operands = problem.operands, []

    def pullback(operands: list[Any], cotangents: Any) -> Any:
        there = copy(problem)
        there.operands = operands
        _, gradients = there.reverse(_like("cotangent", cotangents, there.out_tree, there.outputs))
        return there.in_tree.unflatten(gradients)

    return (value, jax.tree_util.Partial(pullback, operands), aux)[: 2 + has_aux]


def _one_lane(
    derivative: Function, seeds: Sequence[Any], others: Sequence[Aval]
) -> tuple[list[Any], list[Any]]:
    """A derivative of width 1 has no lanes, so only a batch around it runs the batching rules."""
    floats = inexact_positions(others)

    def lane(*given: Any) -> tuple[list[Any], list[Any]]:
        results, derivatives = derivative(given)
        return results, [derivatives[i] for i in floats]

    results, derivatives = in_one_lane(lane, seeds)
    zeros = [tracing.no_tangent(aval.shape) for aval in others]
    return results, tracing.replaced(zeros, floats, derivatives)


def _blocks(
    problem: Problem, derivative: Function, seeded: Sequence[Aval], others: Sequence[Aval]
) -> tuple[list[Any], list[list[Any]]]:
    """Seed each element of `seeded` in a lane of its own, and split the derivatives of `others`.

    Return the results, and a block for each pair, with the axes of the seeded array first.
    """
    starts = [0, *accumulate(prod(aval.shape) for aval in seeded)]
    width = max(starts[-1], 1)
    lanes = (width,) * (width > 1)
    seeds = [
        jnp.eye(width, prod(aval.shape), -start, aval.dtype).reshape(lanes + aval.shape)
        for aval, start in zip(seeded, starts, strict=False)
    ]
    if starts[-1] == 1 and reaches(problem.function, rules.may_mix_lanes):
        results, derivatives = _one_lane(derivative, seeds, others)
    else:
        results, derivatives = derivative(seeds, width)
    rows = [x.reshape(width, *aval.shape) for x, aval in zip(derivatives, others, strict=True)]
    return results, [
        [x[start:end].reshape(aval.shape + x.shape[1:]) for x in rows]
        for aval, start, end in zip(seeded, starts, starts[1:], strict=False)
    ]


def jacfwd(
    fun: Function, argnums: Argnums = 0, has_aux: bool = False, holomorphic: bool = False
) -> Function:
    """Return the Jacobian of `fun`, as one forward pass with a lane for each input."""

    @wraps(fun)
    def jacobian(*args: Any, **kwargs: Any) -> Any:
        problem = _select(fun, argnums, args, kwargs, has_aux)
        _require("the arguments", problem.inputs, holomorphic, True)
        _require("the results", problem.outputs, holomorphic, False, allow_int=True)
        results, columns = _blocks(problem, problem.forward, problem.inputs, problem.outputs)

        def block(column: Any, aval: Aval) -> Any:
            return column.transpose([*range(aval.ndim, column.ndim), *range(aval.ndim)])

        rows = [
            problem.in_tree.unflatten(
                [block(x[row], y) for x, y in zip(columns, problem.inputs, strict=True)]
            )
            for row in range(len(problem.outputs))
        ]
        found = problem.out_tree.unflatten(rows)
        return (found, problem.unflatten(results)[1]) if has_aux else found

    return jacobian


def jacrev(
    fun: Function,
    argnums: Argnums = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
) -> Function:
    """Return the Jacobian of `fun`, as one reverse pass with a lane for each output."""

    @wraps(fun)
    def jacobian(*args: Any, **kwargs: Any) -> Any:
        problem = _select(fun, argnums, args, kwargs, has_aux)
        _require("the arguments", problem.inputs, holomorphic, False, allow_int)
        _require("the results", problem.outputs, holomorphic, True)
        results, rows = _blocks(problem, problem.reverse, problem.outputs, problem.inputs)
        found = problem.out_tree.unflatten([problem.in_tree.unflatten(row) for row in rows])
        return (found, problem.unflatten(results)[1]) if has_aux else found

    return jacobian
