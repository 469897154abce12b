"""`checkify` sees into our code. Its automatic checks go in what JAX would compute instead."""

from __future__ import annotations

from collections.abc import Sequence, Set
from typing import Any

import jax
from jax import lax
from jax.experimental import checkify

from enzyme_mlir.jax.code import Code, code_p
from enzyme_mlir.jax.effects import user_checks
from enzyme_mlir.jax.effects.silencing import quietly
from enzyme_mlir.jax.internals import checkify_jaxpr, error_checks
from enzyme_mlir.jax.jaxprs.tracing import inexact_positions


def _check(*given: Any, code: Code, **_: Any) -> tuple[Any, Any]:
    """Some versions of JAX pass a context before the error."""
    start = next(i for i, x in enumerate(given) if isinstance(x, checkify.Error))
    context, (error, enabled, *operands) = given[:start], given[start:]
    own, results = user_checks.discharged(code, enabled, operands)
    automatic = (
        [] if enabled <= checkify.user_checks else [_automatic(code, enabled, operands, results)]
    )
    closed = jax.make_jaxpr(lambda: list(map(checkify.check_error, [*automatic, own])))()
    return checkify_jaxpr(*context, closed, enabled, error)[0], results


def _automatic(code: Code, enabled: Set[Any], operands: Sequence[Any], results: list[Any]) -> Any:
    """The user's checks stay in the counterpart, which orders their failures among the others."""
    try:
        counterpart = quietly(code.counterpart, user_checks.is_check)
        return checkify.checkify(counterpart, enabled)(*lax.stop_gradient(operands))[0]
    except (NotImplementedError, ValueError):
        # JAX cannot compute this. A NaN in our results is found by the arithmetic on it.
        floats = [results[i] for i in inexact_positions(code.outputs)]
        return checkify.checkify(lambda: [x + 0 for x in floats], enabled)()[0]


error_checks[code_p] = _check
