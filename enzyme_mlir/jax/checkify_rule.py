"""`checkify` sees into our code: it checks what JAX would have computed in its place."""

from __future__ import annotations

from typing import Any

import jax
from jax.experimental import checkify

from enzyme_mlir.jax.code import Code, code_p
from enzyme_mlir.jax.internals import checkify_jaxpr, error_checks
from enzyme_mlir.jax.tracing import inexact_positions


def _check(*given: Any, code: Code, **_: Any) -> tuple[Any, Any]:
    """Some versions of JAX pass a context before the error."""
    start = next(i for i, x in enumerate(given) if isinstance(x, checkify.Error))
    context, (error, enabled, *operands) = given[:start], given[start:]
    results = code(*operands)
    if enabled <= checkify.user_checks:
        return error, results

    try:
        found, _ = checkify.checkify(code.counterpart, enabled)(*operands)
    except (NotImplementedError, ValueError):
        # JAX cannot compute this. A NaN in our results is found by the arithmetic on it.
        floats = [results[i] for i in inexact_positions(code.outputs)]
        found, _ = checkify.checkify(lambda: [x + 0 for x in floats], enabled)()
    closed = jax.make_jaxpr(lambda: checkify.check_error(found))()
    return checkify_jaxpr(*context, closed, enabled, error)[0], results


error_checks[code_p] = _check
