"""`checkify` sees into a request: it checks what JAX would have computed in its place."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import checkify

from enzyme_mlir.jax.internals import checkify_jaxpr, error_checks
from enzyme_mlir.jax.lowering import Request, request_p
from enzyme_mlir.jax.tracing import inexact_positions


def _check(*given: Any, request: Request) -> tuple[Any, Any]:
    """Some versions of JAX pass a context before the error."""
    start = next(i for i, x in enumerate(given) if isinstance(x, checkify.Error))
    context, (error, enabled, *operands) = given[:start], given[start:]
    results = request_p.bind(*operands, request=request)
    if enabled <= checkify.user_checks:
        return error, results

    def primal_and_results(*operands: Any) -> Any:
        """For a derivative that JAX cannot take."""
        # A NaN is reported at an arithmetic op that gives it.
        floats = [results[i] for i in inexact_positions(request.outputs)]
        return request.counterpart.primal(*operands), [x + jnp.zeros_like(x) for x in floats]

    try:
        closed = jax.make_jaxpr(request.counterpart.whole)(*operands)
    except (NotImplementedError, ValueError):
        closed = jax.make_jaxpr(primal_and_results)(*operands)
    return checkify_jaxpr(*context, closed, enabled, error, *operands)[0], results


error_checks[request_p] = _check
