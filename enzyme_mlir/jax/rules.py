"""JAX's own derivatives and batches of a traced function, in the operands that vary."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import JaxprEqn
from jax.interpreters.partial_eval import dce_jaxpr

from enzyme_mlir.jax.internals import BatchTracer, jvp_jaxpr
from enzyme_mlir.jax.primitives import name_in_jax, nested
from enzyme_mlir.jax.tracing import (
    Traced,
    applied,
    conjugate,
    inexact_positions,
    of_jaxpr,
    replaced,
    traced,
    with_lanes,
)

Positions = Sequence[int]

_ONLY_TRANSPOSED = ("custom_lin", "call_hi_primitive_linearized")
"""What JAX's forward mode leaves for a `custom_vjp`. It cannot be run."""


class Tangent(NamedTuple):
    function: Traced
    """Takes the operands and then the tangents, and returns the results and then theirs."""
    varied: Positions
    """The results that have a tangent."""


class Adjoint(NamedTuple):
    augmented: Traced
    """Returns the results, and then the residuals."""
    backward: Traced
    """Takes the residuals and then the seeds, and returns the gradients."""
    reached: Positions
    """The operands that get a gradient."""


class Batched(NamedTuple):
    function: Traced
    mapped: Positions
    """The results that have lanes."""


def restricted(
    function: Traced, operands: Sequence[Any], varied: Positions, seeded: Positions
) -> tuple[Callable[..., Any], list[Any]]:
    """Return `function` from `varied` to `seeded`, with all results as auxiliary, and its point."""

    def call(*floats: Any) -> tuple[list[Any], list[Any]]:
        results = list(function.call(*replaced(operands, varied, floats)))
        return [results[i] for i in seeded], results

    return call, [operands[i] for i in varied]


def holds(function: Traced, test: Callable[[Any], bool]) -> bool:
    """Whether an equation at any depth of `function` passes `test`."""
    equations = function.closed.jaxpr.eqns
    return any(test(x) or any(map(test, nested(x))) for x in equations)


def forward(function: Traced, varied: Positions) -> Tangent:
    """The tangents of the other operands are symbolic zeros."""
    nonzeros = [i in varied for i in range(len(function.inputs))]
    closed, found = jvp_jaxpr(function.closed, nonzeros, False)
    tangent = Tangent(of_jaxpr(closed), [i for i, is_varied in enumerate(found) if is_varied])
    if holds(tangent.function, _is_only_transposed):
        return _transposed_pullback(function, varied)
    return tangent


def _is_only_transposed(equation: JaxprEqn) -> bool:
    return name_in_jax(equation.primitive) in _ONLY_TRANSPOSED


def has_own_primal(equation: JaxprEqn) -> bool:
    """Whether its derivative rule is not JAX's, and so may give other results than it does."""
    wrappers = ("custom_jvp_call", "custom_vjp_call", "call_hi_primitive")
    return name_in_jax(equation.primitive) in (None, *wrappers)


def primal(function: Traced, varied: Positions) -> Traced:
    """Return `function` with the results that its rules give when these operands vary."""
    if not varied:
        return function
    nonzeros = [i in varied for i in range(len(function.inputs))]
    try:
        closed, _ = jvp_jaxpr(function.closed, nonzeros, False)
    except Exception:
        # A missing rule gives no results. That is refused where a derivative is needed.
        return function
    tangent = of_jaxpr(closed)

    def call(*operands: Any) -> list[Any]:
        if holds(tangent, _is_only_transposed):
            restriction, point = restricted(function, operands, varied, ())
            return jax.vjp(restriction, *point, has_aux=True)[2]
        zeros = [jnp.zeros_like(operands[i]) for i in varied]
        return tangent.call(*operands, *zeros)[: len(function.outputs)]

    whole = traced(call, function.inputs).closed
    live, _ = dce_jaxpr(whole.jaxpr, [True] * len(function.outputs), instantiate=True)
    return traced(partial(jax.core.eval_jaxpr, live, whole.consts), function.inputs)


def _transposed_pullback(function: Traced, varied: Positions) -> Tangent:
    """The one forward derivative that agrees with a reverse rule. JAX refuses a nonlinear rule."""
    count, floats = len(function.inputs), inexact_positions(function.outputs)

    def call(*given: Any) -> list[Any]:
        restriction, point = restricted(function, given[:count], varied, floats)
        values, pullback, results = jax.vjp(restriction, *point, has_aux=True)
        return results + jax.linear_transpose(pullback, values)(given[count:])[0]

    return Tangent(traced(call, [*function.inputs, *(function.inputs[i] for i in varied)]), floats)


def reverse(function: Traced, varied: Positions, seeded: Positions) -> Adjoint:
    """The cotangents of the other results are symbolic zeros."""
    structures, reached = [], []

    def probe(position: int, x: Any) -> Any:
        """`jax.vjp` fills in the gradients that are zero, so note which are not."""

        def note(_: None, cotangent: Any) -> tuple[Any]:
            reached.extend([position] * (not isinstance(cotangent, SymbolicZero)))
            return (cotangent,)

        identity = jax.custom_vjp(lambda x: x)
        identity.defvjp(lambda x: (x.value, None), note, symbolic_zeros=True)
        return identity(x)

    def augmented(*operands: Any) -> list[Any]:
        restriction, point = restricted(function, operands, varied, seeded)
        _, pullback, results = jax.vjp(
            lambda *floats: restriction(*map(probe, varied, floats)), *point, has_aux=True
        )
        residuals, structure = jax.tree.flatten(pullback)
        structures.append(structure)
        return results + residuals

    first = traced(augmented, function.inputs)
    saved = first.outputs[len(function.outputs) :]

    def backward(*given: Any) -> list[Any]:
        pullback = jax.tree.unflatten(structures[0], given[: len(saved)])
        gradients = pullback(list(map(conjugate, given[len(saved) :])))
        return [conjugate(gradients[varied.index(i)]) for i in reached]

    second = traced(backward, [*saved, *(function.outputs[i] for i in seeded)])
    return Adjoint(first, second, reached)


def linear_part(function: Traced, tangent: Tangent) -> Traced:
    """Return `tangent` with its tangents in the places of all the results, zero or not."""
    count = len(function.outputs)

    def call(*given: Any) -> list[Any]:
        found = tangent.function.call(*given)
        return replaced(list(map(jnp.zeros_like, found[:count])), tangent.varied, found[count:])

    return traced(call, tangent.function.inputs)


def batched(function: Traced, mapped: Positions, size: int) -> Batched:
    """The operands at `mapped` have lanes. A result has none if the rules give it none."""
    axes = tuple(0 if i in mapped else None for i in range(len(function.inputs)))
    inputs = [with_lanes(x, size) if i in mapped else x for i, x in enumerate(function.inputs)]
    found: list[int] = []

    def single(*operands: Any) -> tuple[list[Any], list[Any]]:
        results = function.call(*operands)
        found.extend(
            i for i, x in enumerate(results) if type(x) is BatchTracer and x.batch_dim is not None
        )
        return [results[i] for i in found], replaced(results, found, [None] * len(found))

    def call(*operands: Any) -> list[Any]:
        wide, shared = jax.vmap(single, axes, (0, None))(*operands)
        return replaced(shared, found, wide)

    return Batched(traced(call, inputs), found)


def _has_own_batching(equation: JaxprEqn) -> bool:
    return name_in_jax(equation.primitive) in (None, "custom_vmap_call", "call_hi_primitive")


def may_mix_lanes(equation: JaxprEqn) -> bool:
    """Whether its batch, or that of its custom derivative, may differ from a loop over lanes."""
    if name_in_jax(equation.primitive) not in ("custom_jvp_call", "custom_vjp_call"):
        return _has_own_batching(equation)
    function = applied(equation)
    varied = [i for i in inexact_positions(function.inputs) if i >= equation.params["num_consts"]]
    try:
        adjoint = reverse(function, varied, inexact_positions(function.outputs))
    except Exception:
        # A rule may raise anything, and no derivative may be asked of it.
        return False
    return any(holds(x, _has_own_batching) for x in (adjoint.augmented, adjoint.backward))
