"""The values that a rule closes over. They become operands of the derivative that uses the rule.

JAX traces a rule only when it is needed. By then the function around it has been traced, so a value
that was computed in there is computed again from the function's operands.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import jax
from jax.extend.core import Literal, find_top_trace
from jax.interpreters.ad import JVPTracer

from enzyme_mlir.analysis.calls import post_order
from enzyme_mlir.jax.internals import LinearizeTracer, unsafe_get_trace_stack
from enzyme_mlir.jax.silencing import quietly
from enzyme_mlir.jax.tracing import bind

_operands: WeakKeyDictionary[Any, dict[Any, Any]] = WeakKeyDictionary()
"""For each trace of ours that has ended while a tracer lives on, the values of its constants."""


def remember(trace: Any, closed: Any) -> None:
    _operands[trace] = dict(zip(closed.jaxpr.constvars, closed.consts, strict=True))


def values_of(captured: Sequence[Any]) -> list[Any]:
    """Return, for use under the current trace, the values that rules have closed over."""
    return [_recomputed(x) if _is_ours(x) else x for x in captured]


def _is_ours(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer) and value._trace in _operands


def _recomputed(tracer: Any) -> Any:
    equations = {id(tracer.parent): tracer.parent}

    def sources(key: int) -> list[int]:
        found = {id(x.parent): x.parent for x in getattr(equations[key], "in_tracers", ())}
        equations.update(found)
        return list(found)

    order = [equations[x] for x in post_order(list(equations), sources) if x != id(None)]
    values = {name: _operand(x) for name, x in _operands[tracer._trace].items()}

    def read(x: Any) -> Any:
        return x.val.val if type(x.val) is Literal else values[x.val]

    for equation in order:
        operands = list(map(read, equation.in_tracers))
        results = quietly(partial(bind, equation.primitive, operands, equation.params))()
        values.update(zip(equation.outvars, results, strict=True))
    return read(tracer)


def _operand(value: Any) -> Any:
    """A rule is not differentiated by the transformation that asks for it, or by an earlier one."""
    running = unsafe_get_trace_stack(find_top_trace(()))
    while isinstance(value, (JVPTracer, LinearizeTracer)) and value._trace not in running:
        value = value.primal
    return values_of([value])[0]
