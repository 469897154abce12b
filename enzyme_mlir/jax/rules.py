"""The rules that users and libraries give JAX, as functions with the signatures of our own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn, jaxpr_as_fun

from enzyme_mlir.jax.tracing import Aval, Traced, conjugate, inexact_positions, is_inexact, replaced


def applied(equation: JaxprEqn) -> Traced:
    """Return the function that one equation applies."""
    primitive = equation.primitive

    def call(*operands: Any) -> Sequence[Any]:
        results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
        return results if primitive.multiple_results else [results]

    return Traced(call, *([x.aval for x in side] for side in (equation.invars, equation.outvars)))


def _with_shadows(avals: Sequence[Aval]) -> list[Aval]:
    return [aval for aval in avals for _ in range(1 + is_inexact(aval))]


def _varying(function: Traced, operands: Sequence[Any]) -> tuple[Any, list[Any]]:
    """Return `function` as one of its real and complex operands alone, and those."""
    positions = inexact_positions(function.inputs)

    def call(*floats: Any) -> tuple[list[Any], list[Any]]:
        results = list(function.call(*replaced(operands, positions, floats)))
        return [results[i] for i in inexact_positions(function.outputs)], results

    return call, [operands[position] for position in positions]


def forward(function: Traced) -> Traced:
    """Return the rule in which a shadow follows each real or complex operand and result."""

    def call(*given: Any) -> list[Any]:
        values, primals, shadows = iter(given), [], []
        for aval in function.inputs:
            primals.append(next(values))
            shadows += [next(values)] if is_inexact(aval) else []
        _, tangents, results = jax.jvp(*_varying(function, primals), shadows, has_aux=True)
        pairs = zip(results, function.outputs, strict=True)
        return [x for y, aval in pairs for x in ([y, tangents.pop(0)] if is_inexact(aval) else [y])]

    return Traced(call, _with_shadows(function.inputs), _with_shadows(function.outputs))


def reverse(function: Traced) -> tuple[Traced, Traced]:
    """Return the augmented pass, which also returns what it saves, and the reverse pass."""
    structures = []

    def augmented(*operands: Any) -> list[Any]:
        call, floats = _varying(function, operands)
        _, pullback, results = jax.vjp(call, *floats, has_aux=True)
        saved, structure = jax.tree.flatten(pullback)
        structures.append(structure)
        return results + saved

    closed = jax.make_jaxpr(augmented)(*function.inputs)
    saved = closed.out_avals[len(function.outputs) :]

    def backward(*given: Any) -> list[Any]:
        pullback = jax.tree.unflatten(structures[0], given[: len(saved)])
        return list(map(conjugate, pullback(list(map(conjugate, given[len(saved) :])))))

    seeds, gradients = (list(filter(is_inexact, x)) for x in (function.outputs, function.inputs))
    return (
        Traced(jaxpr_as_fun(closed), function.inputs, closed.out_avals),
        Traced(backward, [*saved, *seeds], gradients),
    )
