"""`checkify` sees into a request: it checks what JAX would have computed in its place."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
from jax.experimental import checkify

from enzyme_mlir.errors import Error
from enzyme_mlir.jax.internals import checkify_jaxpr, error_checks
from enzyme_mlir.jax.lowering import Request, request_p
from enzyme_mlir.jax.tracing import inexact_positions, users_position


def _check(*given: Any, request: Request) -> tuple[Any, Any]:
    """Some versions of JAX pass a context before the error."""
    start = next(i for i, x in enumerate(given) if isinstance(x, checkify.Error))
    context, (error, enabled, *operands) = given[:start], given[start:]
    results = request_p.bind(*operands, request=request)
    if enabled <= checkify.user_checks:
        return error, results

    whole, primal, mapped = request.counterpart

    def errors_of(function: Callable[..., Any]) -> Any:
        return mapped(checkify.checkify(function, enabled))(*operands)[0]

    try:
        found = [errors_of(whole)]
    except (NotImplementedError, ValueError):
        # JAX cannot take this derivative. A NaN in ours is found by the arithmetic on it.
        floats = [results[i] for i in inexact_positions(request.outputs)]
        add_zero = checkify.checkify(lambda: [x + 0 for x in floats], enabled)
        try:
            found = [errors_of(primal), add_zero()[0]]
        except (NotImplementedError, ValueError) as failure:
            problem = "JAX cannot add automatic checks to this function"
            hint = "one cause is a while_loop whose condition a vmap maps"
            raise Error(f"{problem} ({hint})", users_position()) from failure
    closed = jax.make_jaxpr(lambda: list(map(checkify.check_error, found)))()
    return checkify_jaxpr(*context, closed, enabled, error)[0], results


error_checks[request_p] = _check
