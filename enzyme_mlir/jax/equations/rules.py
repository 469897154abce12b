"""JAX's own derivatives and batches of a traced function, in the operands that vary."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.extend.core import Jaxpr, JaxprEqn, find_top_trace, jaxprs_in_params
from jax.interpreters import ad
from jax.interpreters.partial_eval import dce_jaxpr

from enzyme_mlir.analysis.choices import Level
from enzyme_mlir.jax.devices import enclosures
from enzyme_mlir.jax.effects.silencing import quietly
from enzyme_mlir.jax.equations.thunks import mapping_captured
from enzyme_mlir.jax.internals import (
    batch_jaxpr2,
    jvp_jaxpr,
    no_axis_name,
    partial_eval_jaxpr_nounits,
)
from enzyme_mlir.jax.jaxprs.primitives import holds, is_transparent, name_in_jax
from enzyme_mlir.jax.jaxprs.tracing import (
    Positions,
    Traced,
    conjugate,
    inexact_positions,
    ref_positions,
    replaced,
    side_effects,
    traced,
    without,
)
from enzyme_mlir.jax.lowering import lower

_ONLY_TRANSPOSED = ("custom_lin", "call_hi_primitive_linearized")
"""What JAX's forward mode leaves for a `custom_vjp`. It cannot be run."""


class Answer(NamedTuple):
    """What a rule gives. Each function here says what these are."""

    functions: Sequence[Traced]
    positions: Positions = ()


def restricted(
    function: Callable[..., Sequence[Any]],
    operands: Sequence[Any],
    varied: Positions,
    seeded: Positions,
) -> tuple[Callable[..., Any], list[Any]]:
    """Return `function` from `varied` to `seeded`, with all results as auxiliary, and its point."""

    def call(*floats: Any) -> tuple[list[Any], list[Any]]:
        results = list(function(*replaced(operands, varied, floats)))
        return [results[i] for i in seeded], results

    return call, [operands[i] for i in varied]


def _has(function: Traced, *names: str) -> bool:
    return holds(function.closed.jaxpr, lambda x: name_in_jax(x.primitive) in names)


def is_only_transposed(function: Traced) -> bool:
    return _has(function, *_ONLY_TRANSPOSED)


def has_backward_rule(equation: JaxprEqn) -> bool:
    """Whether it is a `custom_vjp`, in either of the forms that JAX gives that."""
    return "bwd" in equation.params or hasattr(equation.params.get("_prim"), "bwd")


def _jvp(function: Traced, varied: Positions) -> tuple[Traced, Positions]:
    """The tangents of the other operands are symbolic zeros."""
    closed, found = jvp_jaxpr(
        function.closed, [i in varied for i in range(len(function.inputs))], False
    )
    return Traced(closed), tuple(i for i, is_varied in enumerate(found) if is_varied)


def _jvp_if_any(function: Traced, varied: Positions) -> tuple[Traced, Positions] | None:
    """A rule that is missing, or raises, matters only if its derivative turns out to be needed."""
    try:
        return _jvp(function, varied)
    except jax.errors.UnexpectedTracerError:
        raise
    except Exception:
        return None


def varying(function: Traced, varied: Positions) -> Answer:
    """Give the results whose tangents are not symbolic zeros."""
    params = [x.params for x in function.closed.jaxpr.eqns]
    is_dense = any("bwd" in x or not x.get("symbolic_zeros", True) for x in params)
    found = None if is_dense else _jvp_if_any(function, varied)
    return Answer([], found[1] if found else inexact_positions(function.outputs))


def forward(function: Traced, varied: Positions, guarded: Positions) -> Answer:
    """Give `(operands, tangents) -> (results, tangents)`, and the results that have a tangent."""
    function = enclosures.for_tangents(function, guarded)
    tangent, found = _jvp(function, varied)
    if is_only_transposed(tangent):
        return _transposed_pullback(function, varied)
    if not _has(tangent, "custom_vmap_call"):
        return Answer([tangent], found)
    # One equation gives both a result and its tangent, and in a Jacobian would give both lanes.
    (alone,), count = primal(function, varied).functions, len(function.outputs)

    def apart(*given: Any) -> list[Any]:
        return [*alone.call(*given[: len(function.inputs)]), *quietly(tangent.call)(*given)[count:]]

    return Answer([traced(apart, tangent.inputs)], found)


def primal(function: Traced, varied: Positions) -> Answer:
    """Give `function` with the results of its rules, for when no derivative is needed."""
    if (found := _jvp_if_any(function, varied)) is None:
        return Answer([])
    tangent, _ = found

    def call(*operands: Any) -> list[Any]:
        # A rule that prints its tangents must not be given zeros.
        if is_only_transposed(tangent) or side_effects(tangent.closed.effects):
            restriction, point = restricted(function.call, operands, varied, ())
            return jax.vjp(restriction, *point, has_aux=True)[2]
        zeros = [jnp.zeros_like(operands[i]) for i in varied]
        if _has(tangent, "custom_vmap_call"):
            # JAX fails to batch its derivative if an operand has lanes and its tangent has none.
            zeros = [jnp.where(False, jax.lax.stop_gradient(operands[i]), 0) for i in varied]
        return tangent.call(*operands, *zeros)[: len(function.outputs)]

    whole = traced(call, function.inputs).closed
    live, _ = dce_jaxpr(whole.jaxpr, [True] * len(function.outputs), instantiate=True)
    return Answer([traced(partial(jax.core.eval_jaxpr, live, whole.consts), function.inputs)])


def _transposed_pullback(function: Traced, varied: Positions) -> Answer:
    """The one forward derivative that agrees with a reverse rule. JAX refuses a nonlinear rule."""
    count, floats = len(function.inputs), inexact_positions(function.outputs)

    def call(*given: Any) -> list[Any]:
        restriction, point = restricted(function.call, given[:count], varied, floats)
        values, pullback, results = jax.vjp(restriction, *point, has_aux=True)
        return results + _transpose(pullback, values, given[count:])

    tangents = [function.inputs[i].to_tangent_aval() for i in varied]
    return Answer([traced(call, [*function.inputs, *tangents])], floats)


def _transpose(pullback: Any, like: Sequence[Any], tangents: Sequence[Any]) -> list[Any]:
    """Transposing this again gives `pullback` itself, even if that adds a constant or prints.

    The rule that says so is on an identity, so that our passes still see the arithmetic.
    """
    shapes = list(map(jax.typeof, like))
    residuals, tree = jax.tree.flatten(pullback)

    def push(saved: list[Any], given: Sequence[Any]) -> list[Any]:
        return jax.linear_transpose(tree.unflatten(saved), shapes)(given)[0]

    def augmented(*primals: Any) -> Any:
        saved, given, results = custom_vjp_primal_tree_values(primals)
        varied = {i: x.value for i, x in enumerate(primals[0]) if x.perturbed}
        _, rest = jax.vjp(lambda x: push(replaced(saved, x, x.values()), given), varied)
        return results, (saved, rest)

    def backward(kept: Any, cotangents: list[Any]) -> tuple[list[Any], Any, None]:
        saved, rest = kept
        seeds = [ad.zeros_like_aval(x.aval) if type(x) is SymbolicZero else x for x in cotangents]
        gradients = list(map(rest(seeds)[0].get, range(len(saved))))
        return gradients, tree.unflatten(saved)(seeds), None

    ruled = jax.custom_vjp(lambda saved, given, results: results)
    ruled.defvjp(augmented, backward, symbolic_zeros=True)
    return ruled(residuals, tangents, push(residuals, tangents))


def reverse(function: Traced, varied: Positions, seeded: Positions, level: Level) -> Answer:
    """Give `operands -> (results, residuals)` and `(residuals, seeds) -> gradients`, and the
    operands that get a gradient. The cotangents of the other results are symbolic zeros.
    """
    function = enclosures.for_seeds(function, seeded, level)
    try:
        return _pullback(function.call, function, varied, seeded)
    except (NotImplementedError, ValueError):
        tangent, found = _jvp(function, varied)
        if not _has_transparent_loop(tangent.closed.jaxpr) or is_only_transposed(tangent):
            raise
    # JAX cannot transpose the loops of this forward rule, but it can transpose our code of them.
    code, constants = lower(tangent.closed)
    count, (alone,) = len(function.outputs), primal(function, varied).functions
    ruled = jax.custom_jvp(function.call)

    def rule(operands: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        results = alone.call(*operands)
        zeros = [SymbolicZero(jax.typeof(x).to_tangent_aval()) for x in results]
        linear = code.silenced()(*constants, *operands, *(tangents[i] for i in varied))
        return results, replaced(zeros, found, linear[count:])

    ruled.defjvp(rule, symbolic_zeros=True)
    return _pullback(ruled, function, varied, seeded)


def _has_transparent_loop(jaxpr: Jaxpr) -> bool:
    return any(
        x.primitive.name == "while" or any(map(_has_transparent_loop, jaxprs_in_params(x.params)))
        for x in jaxpr.eqns
        if is_transparent(x)
    )


def _pullback(
    call: Callable[..., Sequence[Any]], like: Traced, varied: Positions, seeded: Positions
) -> Answer:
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
        restriction, point = restricted(call, operands, varied, seeded)
        restriction = restriction if seeded else partial(_without_cotangents, restriction)
        _, pullback, results = jax.vjp(
            lambda *floats: restriction(*map(probe, varied, floats)), *point, has_aux=True
        )
        residuals, structure = jax.tree.flatten(pullback)
        refs = {i: residuals[i] for i in ref_positions(list(map(jax.typeof, residuals)))}
        if any(getattr(x, "_trace", None) is find_top_trace(()) for x in refs.values()):
            raise TypeError("its backward rule can only use a whole Ref from outside the function")
        structures.append((structure, refs))
        return results + without(residuals, tuple(refs))

    first = traced(augmented, like.inputs)
    saved = first.outputs[len(like.outputs) :]

    def backward(*given: Any) -> list[Any]:
        (structure, refs), arrays = structures[0], iter(given)
        leaves = [refs[i] if i in refs else next(arrays) for i in range(structure.num_leaves)]
        pullback = structure.unflatten(leaves)
        gradients = pullback(list(map(conjugate, given[len(saved) :])) or [jnp.float32(1)])
        found = ((gradients[varied.index(i)], like.inputs[i].dtype) for i in reached)
        return [conjugate(x if x.dtype == dtype else x.astype(dtype)) for x, dtype in found]

    second = traced(backward, [*saved, *(like.outputs[i].to_ct_aval() for i in seeded)])
    return Answer([first, second], tuple(reached))


def _without_cotangents(restriction: Callable[..., Any], *point: Any) -> Any:
    """Return a number that is computed from all the results, and gives them symbolic zeros."""
    sink = jax.custom_vjp(lambda _: jnp.float32(0))
    sink.defvjp(lambda _: (jnp.float32(0), None), lambda *_: (None,))
    return [sink(results := restriction(*point)[1])], results


def partial_eval(
    function: Traced, unknown: Positions, deferred: Positions = ()
) -> tuple[Traced, Traced, Positions]:
    """Return `known operands -> (known results, residuals)`, `(residuals, unknown operands) ->
    other results`, and the positions of those, which take in the `deferred` ones.
    """
    operands = [i in unknown for i in range(len(function.inputs))]
    results = [i in deferred for i in range(len(function.outputs))]
    first, second, found, _ = partial_eval_jaxpr_nounits(function.closed, operands, results)
    return Traced(first), Traced(second), tuple(i for i, x in enumerate(found) if x)


def stages(function: Traced, unknown: Positions) -> Answer:
    """Give the parts of `partial_eval`, unless the first has no results or effects of its own."""
    first, second, found = partial_eval(function, unknown)
    is_idle = len(found) == len(function.outputs) and not side_effects(first.closed.effects)
    return Answer([] if is_idle else [first, second], found)


def _is_custom_tangent(equation: JaxprEqn) -> bool:
    """Whether it is the JVP of a `custom_vmap`, whose rule may fail if only tangents are mapped."""
    return getattr(equation.params.get("rule"), "__name__", "") == "jvp_of_rule_rule"


def is_named(axis: Any) -> bool:
    """Whether a rule may name this axis of a batch. Its equation need not show that it does."""
    return axis is not None and axis.name is not no_axis_name


def batched(function: Traced, axis: Any, mapped: Positions) -> Answer:
    """Give `function` with lanes on the operands at `mapped`, and the results that get them.

    Without a batching rule, give no function.
    """
    function = enclosures.opened(function)
    axes = tuple(0 if i in mapped else None for i in range(len(function.inputs)))
    try:
        closed = function.closed.replace(jaxpr=mapping_captured(function.closed.jaxpr))
        closed, found = batch_jaxpr2(closed, axis, axes)
    except (NotImplementedError, ValueError) as error:
        if isinstance(error, ValueError) and not holds(function.closed.jaxpr, _is_custom_tangent):
            raise
        return Answer([], tuple(range(len(function.outputs))))
    wide = Traced(closed)

    def call(*operands: Any) -> list[Any]:
        pairs = zip(wide.call(*operands), found, strict=True)
        return [jnp.moveaxis(x, place, 0) if place else x for x, place in pairs]

    positions = tuple(i for i, place in enumerate(found) if place is not None)
    return Answer([traced(call, wide.inputs) if any(found) else wide], positions)
