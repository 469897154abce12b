"""JAX's rules for a call of `Code`. Each binds what one of our transforms makes of it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Primitive, Var
from jax.extend.core.primitives import closed_call_p
from jax.interpreters import ad, batching, mlir, partial_eval

from enzyme_mlir.errors import Error
from enzyme_mlir.jax import internals
from enzyme_mlir.jax.code import Code, Purpose, code_p
from enzyme_mlir.jax.equations.rules import is_named
from enzyme_mlir.jax.jaxprs.tracing import (
    Positions,
    conjugate,
    inexact_positions,
    replaced,
    traced,
    without,
)
from enzyme_mlir.jax.transforms import transformations
from enzyme_mlir.jax.transforms.transformations import Halves, Stages

Values = Sequence[Any]


def _nonzero(derivatives: Values) -> Positions:
    found = (i for i, x in enumerate(derivatives) if type(x) is not ad.Zero)
    return tuple(i for i in found if jax.typeof(derivatives[i]).dtype != jax.dtypes.float0)


def _wanted(code: Code) -> Positions:
    return tuple(i for i in inexact_positions(code.outputs) if i not in code.auxiliary)


def _tangents(code: Code, positions: Positions, nonzero: Values) -> list[Any]:
    return replaced([ad.Zero(x.to_tangent_aval()) for x in code.outputs], positions, nonzero)


def _passed(halves: Halves | Stages, operands: Values, results: Values) -> list[Any]:
    """Return what the second half takes of the first one's operands and results."""
    known = [*operands, *halves.captured, *results]
    return [known[i] for i in halves.passed]


def _jvp(operands: Values, tangents: Values, *, code: Code, **_: Any) -> tuple[Values, Values]:
    varied, count = _nonzero(tangents), len(code.outputs)
    try:
        derived, captured, found = transformations.forward(code, varied, _wanted(code))
    except Error as error:
        # JAX may only want to transpose this, and a `custom_vjp` may allow no more.
        return _jvp_to_transpose(operands, tangents, code=code, refusal=error)
    values = derived(*operands, *(tangents[i] for i in varied), *captured)
    return values[:count], _tangents(code, found, values[count:])


@dataclass(frozen=True, eq=False)
class _Linear:
    """The derivative of `code` at a point, in a form that can only be transposed."""

    code: Code
    varied: Positions
    seeded: Positions
    second: Halves | None
    """The gradient for seeds on all those results, unless one of them cannot take a seed."""
    refusal: Error | None


# JAX caches the types of each call by its parameters, and would keep all that this refers to.
internals.weakref_cache_key_types.add(_Linear)

linear_p = Primitive("enzyme_linear")
linear_p.multiple_results = True
linear_p.def_abstract_eval(
    lambda *_, linear: [linear.code.outputs[i].to_tangent_aval() for i in linear.seeded]
)


def _refuse_forward(*_: Any, linear: _Linear) -> NoReturn:
    raise linear.refusal or TypeError("a derivative in reverse mode can only be transposed")


def _jvp_to_transpose(
    operands: Values, tangents: Values, *, code: Code, refusal: Error | None = None, **_: Any
) -> tuple[Values, Values]:
    """Run the forward sweep, and leave a primitive whose transpose is the reverse sweep."""
    varied, count = _nonzero(tangents), len(code.outputs)
    try:
        halves = kept = transformations.reverse(code, varied, _wanted(code), code.purpose)
    except Error:
        # The cause may lie behind a result whose cotangent will turn out to be zero.
        halves, kept = transformations.reverse(code, varied, ()), None
    values = halves.first(*operands, *halves.captured)
    saved = _passed(halves, operands, values)
    seeded = _wanted(code) if kept is None else kept.seeded
    linear = _Linear(code, varied, seeded, kept and kept._replace(captured=[]), refusal)
    found = linear_p.bind(*saved, *(tangents[i] for i in varied), linear=linear) if seeded else []
    return values[:count], _tangents(code, seeded, found)


def _transpose_linear(cotangents: Values, *given: Any, linear: _Linear) -> list[Any]:
    saved, halves = given[: -len(linear.varied)], linear.second
    seeds = {linear.seeded[i]: cotangents[i] for i in _nonzero(cotangents)}
    takes_all = len(seeds) == len(linear.seeded) or linear.code.purpose is Purpose.PULLBACK
    if halves is not None and (takes_all or not halves.first.is_repeatable):
        dense = dict(zip(linear.seeded, map(ad.instantiate_zeros, cotangents), strict=True))
        gradients = _reverse_sweep(halves, saved, dense)
    else:
        gradients = _pull_back(linear.code, saved[: len(linear.code.inputs)], linear.varied, seeds)
    return [None] * len(saved) + [gradients.get(i) for i in linear.varied]


def _reverse_sweep(halves: Halves, saved: Values, seeds: dict[int, Any]) -> dict[int, Any]:
    gradients = halves.second(*saved, *(conjugate(seeds[i]) for i in halves.seeded))
    return dict(zip(halves.reached, map(conjugate, gradients), strict=True))


def _pull_back(
    code: Code, operands: Values, varied: Positions, seeds: dict[int, Any]
) -> dict[int, Any]:
    """Return the gradients for these seeds alone. The forward sweep runs again, in silence."""
    if not seeds:
        return {}
    halves = transformations.reverse(code, varied, tuple(seeds))
    values = halves.first.silenced()(*operands, *halves.captured)
    return _reverse_sweep(halves, _passed(halves, operands, values), seeds)


def _transpose(cotangents: Values, *operands: Any, code: Code, **_: Any) -> list[Any]:
    """The transpose of a linear function is its gradient, at zero as anywhere."""
    linear = tuple(i for i, x in enumerate(operands) if ad.is_undefined_primal(x))
    point = replaced(operands, linear, [ad.zeros_like_aval(code.inputs[i]) for i in linear])
    gradients = _pull_back(code, point, linear, {i: cotangents[i] for i in _nonzero(cotangents)})
    return [gradients.get(i) for i in range(len(operands))]


_to_transpose_p = Primitive("enzyme")
_to_transpose_p.multiple_results = True


def _linearize(is_vjp: bool, *given: Any, **params: Any) -> Any:
    """JAX makes its linearization, whose form differs among versions, out of a JVP rule."""
    ruled = _to_transpose_p if is_vjp else code_p
    return internals.fallback_linearize_rule(ruled, is_vjp, *given, **params)


def _partial_eval(trace: Any, *tracers: Any, code: Code, **_: Any) -> list[Any]:
    """Run now what the known operands decide, and stage the rest with its residuals."""
    unknown = tuple(i for i, x in enumerate(tracers) if not x.is_known())
    known = [x.pval.get_known() for x in without(tracers, unknown)]
    if not unknown:
        return code(*known)
    stages = transformations.partial_eval(code, unknown)
    early = stages.first(*known, *stages.captured)
    given = [*_passed(stages, known, early), *(tracers[i] for i in unknown)]
    staged = [trace.instantiate_const(trace.to_jaxpr_tracer(x)) for x in given]
    late = trace.default_process_primitive(code_p, staged, stages.second.params)
    sources = iter(early), iter(late)
    return [next(sources[i in stages.unknown]) for i in range(len(code.outputs))]


def _rematerialize(
    saveable: Any, unknowns: Sequence[bool], at_hand: Sequence[bool], equation: JaxprEqn
) -> tuple[JaxprEqn, JaxprEqn, list[bool], list[bool], list[Var]]:
    """The rule for `jax.checkpoint`: compute the known results now, and everything again later."""
    code, count = equation.params["code"], len(equation.outvars)
    known, found = equation, tuple[int, ...]()
    if unknown := tuple(i for i, is_unknown in enumerate(unknowns) if is_unknown):
        stages = transformations.partial_eval(code, unknown)
        operands, found = without(equation.invars, unknown), stages.unknown
        first = traced(
            lambda *given: stages.first(*given, *stages.captured)[: count - len(found)],
            [x.aval for x in operands],
        ).closed
        known = equation.replace(
            primitive=closed_call_p,
            params={"call_jaxpr": first},
            invars=operands,
            outvars=without(equation.outvars, found),
            effects=first.effects,
        )
    saved = [x for x, had in zip(equation.invars, at_hand, strict=True) if not had]
    return known, equation, [i in found for i in range(count)], [True] * count, saved


def _batch(axis: Any, operands: Values, places: Values, *, code: Code, **_: Any) -> Any:
    mapped = tuple(i for i, place in enumerate(places) if place is not None)
    if not mapped and not (code.calls and is_named(axis)):
        return code(*operands), [None] * len(code.outputs)
    stacks = [jnp.moveaxis(operands[i], places[i], 0) for i in mapped]
    derived, captured, found = transformations.batch(replace(code, auxiliary=()), axis, mapped)
    results = derived(*replaced(operands, mapped, stacks), *captured)
    return results, [0 if i in found else None for i in range(len(results))]


ad.primitive_jvps[code_p] = _jvp
ad.primitive_jvps[_to_transpose_p] = _jvp_to_transpose
internals.primitive_linearizations[code_p] = _linearize
ad.primitive_transposes[code_p] = _transpose
batching.fancy_primitive_batchers[code_p] = _batch
partial_eval.custom_partial_eval_rules[code_p] = _partial_eval
partial_eval.partial_eval_jaxpr_custom_rules[code_p] = _rematerialize

ad.primitive_transposes[linear_p] = _transpose_linear
linear_p.def_impl(_refuse_forward)
mlir.register_lowering(linear_p, _refuse_forward)
ad.primitive_jvps[linear_p] = batching.fancy_primitive_batchers[linear_p] = _refuse_forward
