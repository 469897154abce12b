"""The values that a rule closes over. They become operands of the derivative that uses the rule.

JAX traces a rule only when it is needed. Its own transformations are then still in the function,
but we have traced all of it. So the rule meets tracers that are *stale*: their traces have ended,
or the call has passed them. Their values are computed again from the function's operands.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from copy import copy
from functools import partial
from traceback import walk_tb
from typing import Any, TypeVar
from weakref import finalize

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, find_top_trace
from jax.interpreters.ad import JVPTracer

from enzyme_mlir.analysis.calls import post_order
from enzyme_mlir.errors import Error
from enzyme_mlir.jax import internals
from enzyme_mlir.jax.effects.silencing import quietly
from enzyme_mlir.jax.internals import (
    BatchTracer,
    LinearizeTracer,
    has_ended,
    unsafe_get_trace_stack,
)
from enzyme_mlir.jax.jaxprs.tracing import bind, title, users_position

T = TypeVar("T")

_operands: dict[int, Any] = {}
"""The operand of a traced function that a tracer stands for, by its `id` and while it lives."""


class Unreachable(Exception):
    """A value cannot be computed outside its trace."""

    def __init__(self, tracer: Any, origin: str) -> None:
        super().__init__(f"its rule closes over a value from {origin}; make that an argument")
        self.tracer = tracer

    def spoils(self, value: Any) -> bool:
        return any(x is self.tracer for x in _ancestry([value], lambda _: True))


def remember(trace: Any) -> None:
    """Note the operands of a function, just before its trace ends."""
    for tracer in trace.frame.constid_to_tracer.values():
        _operands[id(tracer)] = tracer.get_const()
        finalize(tracer, _operands.pop, id(tracer))


def allowing_stale(call: Callable[[], T]) -> T:
    """Return `call()`, which traces rules. Where JAX rejects a stale tracer, renew it and retry."""
    while True:
        try:
            with internals.traceback_filtering("off"):
                return call()
        except jax.errors.UnexpectedTracerError as error:
            *_, (frame, _) = walk_tb(error.__traceback__)
            if not _renew(frame.f_locals):
                raise


def _renew(names: Any) -> bool:
    """Take the variables of the frame that raised. Only rules can still reach these tracers."""
    tracers = [x for x in names.values() if isinstance(x, jax.core.Tracer)]
    if invalid := [x._trace for x in tracers if not x._trace.is_valid()]:
        for trace in invalid:
            trace._invalidated = False
        return True
    # JAX 0.12 rejects, in the forward rule of a `custom_vjp`, the tracers of the call's own trace.
    own = [x for x in names.get("consts", ()) if has_ended(x) and x._trace is names.get("self")]
    for tracer in own:
        tracer._trace = copy(tracer._trace)
    return bool(own)


def values_of(captured: Sequence[Any]) -> list[Any]:
    """Return, for use under the current trace, the values that rules have closed over."""
    running = unsafe_get_trace_stack(find_top_trace(()))

    def is_stale(x: Any) -> bool:
        """A rule is not transformed by the trace that asks for it, or by an earlier one."""
        if not isinstance(x, (JVPTracer, LinearizeTracer, BatchTracer)):
            return has_ended(x)
        if running[0] is None and unsafe_get_trace_stack(x._trace)[0] is not None:
            return False  # We are in another rule, cut off from the traces outside. It captures x.
        return not any(getattr(trace, "tag", None) is x._trace.tag for trace in running)

    return _recomputed(captured, is_stale, None)


def refuse_embedded(equation: JaxprEqn) -> None:
    """When JAX itself transforms a body, what a rule in it closes over stays a constant there."""
    if equation.primitive not in internals.NAMES:
        return  # A library's primitive may keep a jaxpr whose constants it passes as operands.
    bodies = jax.tree.leaves((*equation.params.values(),), lambda x: type(x) is not tuple)
    constants = (x for body in bodies if isinstance(body, ClosedJaxpr) for x in body.consts)
    if any(isinstance(x, jax.core.Tracer) for x in constants):
        problem = "a rule in it closes over a traced value; make that an argument"
        raise Error(f"cannot transform '{title(equation)}': {problem}", users_position(equation))


def with_lanes(captured: Sequence[Any], trace: Any) -> list[Any]:
    """Move the values that `trace`'s axis maps into that trace. The others may wait."""
    mapped = set()
    for x in _ancestry(captured, lambda _: True):
        if _is_mapped(x, trace) or any(id(source) in mapped for source in _sources(x)):
            mapped.add(id(x))
    return _recomputed(captured, lambda x: id(x) in mapped, trace)


def _is_mapped(x: Any, trace: Any) -> bool:
    return isinstance(x, BatchTracer) and x._trace.axis_data is getattr(trace, "axis_data", None)


def _sources(x: Any) -> Sequence[Any]:
    """Return the values from which a tracer can be had again."""
    if isinstance(x, (JVPTracer, LinearizeTracer)):
        return [x.primal]
    if id(x) in _operands:
        return [_operands[id(x)]]
    return x.parent.in_tracers if has_ended(x) and x.parent else []


def _ancestry(values: Sequence[Any], is_stale: Callable[[Any], bool]) -> list[Any]:
    """Return `values` and the sources of all that are stale, each after its own."""
    known = {id(x): x for x in values}

    def sources(key: int) -> list[int]:
        found = {id(x): x for x in _sources(known[key])} if is_stale(known[key]) else {}
        known.update(found)
        return list(found)

    return [known[key] for key in post_order(list(known), sources)]


def _recomputed(captured: Sequence[Any], is_stale: Callable[[Any], bool], trace: Any) -> list[Any]:
    values: dict[int, Any] = {}
    results: dict[Any, Any] = {}

    def again(x: Any) -> Any:
        sources = [values[id(source)] for source in _sources(x)]
        if _is_mapped(x, trace):
            return BatchTracer(trace, x.val, x.batch_dim)
        if has_ended(x) and x.parent:
            if x.val not in results:
                results.update(zip(x.parent.outvars, _siblings(x, sources), strict=True))
            return results[x.val]
        if has_ended(x) and type(x.val) is Literal:
            return x.val.val
        if not sources:
            raise Unreachable(x, "inside a loop, a branch, a jit or a vmap")
        return sources[0]

    for x in _ancestry(captured, is_stale):
        values[id(x)] = again(x) if is_stale(x) else x
    return [values[id(x)] for x in captured]


def _siblings(tracer: Any, operands: Sequence[Any]) -> list[Any]:
    """Return all the results of the equation that made `tracer`, for other operands."""
    if not all(isinstance(jax.typeof(x), jax.core.ShapedArray) for x in [tracer, *operands]):
        raise Unreachable(tracer, "a Ref")
    call = partial(bind, tracer.parent.primitive, operands, tracer.parent.params)
    return list(quietly(call)() if tracer.parent.effects else call())
