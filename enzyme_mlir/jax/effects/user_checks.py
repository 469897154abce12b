"""Discharges the user's checks: makes code that carries a checkify error through them."""

from __future__ import annotations

from collections.abc import Sequence, Set
from typing import Any

import jax
from jax.experimental import checkify
from jax.extend.core import JaxprEqn

from enzyme_mlir.jax.code import Code
from enzyme_mlir.jax.effects.carrying import with_state
from enzyme_mlir.jax.effects.silencing import quietly
from enzyme_mlir.jax.equations.opaque import Opaque, Variant
from enzyme_mlir.jax.internals import ErrorEffect
from enzyme_mlir.jax.jaxprs.primitives import name_in_jax
from enzyme_mlir.jax.jaxprs.tracing import element_name, residual_aval, traced


def failures(holder: Code | Opaque) -> list[Any]:
    """Return the effects that stand for each kind of error that it may raise, and its payload."""
    return sorted(x for x in holder.effects if isinstance(x, ErrorEffect))


def is_check(equation: JaxprEqn) -> bool:
    return name_in_jax(equation.primitive) == "check"


def discharged(code: Code, enabled: Set[Any], operands: Sequence[Any]) -> tuple[Any, list[Any]]:
    """Return the error from the `enabled` checks, and the results. Other checks are dropped."""
    effects = [x for x in failures(code) if x.error_type in enabled]
    error = checkify.Error({}, {}, {}, {})._add_placeholder_effects(effects)
    if not effects:
        return error, (code.silenced(_is_no_check) if failures(code) else code)(*operands)
    start, tree = jax.tree.flatten(error)
    state = [residual_aval(x.shape, element_name(x)) for x in map(jax.typeof, start)]
    kinds, count = frozenset(x.error_type for x in effects), len(start)

    def checked(call: Opaque) -> Opaque:
        def step(*given: Any) -> list[Any]:
            nonlocal tree
            found, results = checkify.checkify(call.function.call, kinds)(*given[:-count])
            leaves, tree = jax.tree.flatten(_merged(kinds, tree.unflatten(given[-count:]), found))
            return [*results, *leaves]

        return Variant(call, traced(step, [*call.function.inputs, *state]))

    calls = {i: checked(call) for i, call in enumerate(code.calls) if failures(call)}
    unchecked = quietly(code.counterpart, _is_no_check)
    carrier = with_state(code, calls, state, lambda *x: [*unchecked(*x[:-count]), *x[-count:]])
    values = carrier(*operands, *start)
    return tree.unflatten(values[-count:]), values[:-count]


def _merged(enabled: Set[Any], *errors: Any) -> Any:
    """Return one error, in which the first failure of each kind wins."""
    return checkify.checkify(lambda: list(map(checkify.check_error, errors)), enabled)()[0]


def run_eagerly(code: Code, operands: Sequence[Any]) -> list[Any]:
    """Raise the first failure. Without `checkify` around it, a `debug_check` does nothing."""
    error, results = discharged(code.silenced(_is_no_debug_check), checkify.all_checks, operands)
    error.throw()
    return results


def _is_no_check(equation: JaxprEqn) -> bool:
    return not is_check(equation)


def _is_no_debug_check(equation: JaxprEqn) -> bool:
    return not (is_check(equation) and equation.params["debug"])
