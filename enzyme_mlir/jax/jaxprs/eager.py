"""Makes operands of what may differ from one eager call to the next, so that all share one program.

{ lambda x. let y = mul x 0.5 in y }   ==>   { lambda k; x. let y = mul x k in y }
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var, unsafe_am_i_under_a_jit_DO_NOT_USE

from enzyme_mlir.jax.internals import NAMES, separate_consts
from enzyme_mlir.jax.jaxprs.tracing import is_inexact

_in_eager_call = ContextVar("in an eager call", default=False)


def _is_eager() -> bool:
    return _in_eager_call.get() or not unsafe_am_i_under_a_jit_DO_NOT_USE()


@contextmanager
def tracing_a_call() -> Iterator[None]:
    """Our own trace does not count as a `jit` for the calls inside it."""
    token = _in_eager_call.set(_is_eager())
    try:
        yield
    finally:
        _in_eager_call.reset(token)


def generalized(closed: Any) -> Any:
    """Under `jit`, return `closed`. Otherwise make constants of its numbers, and own its arrays."""
    if not _is_eager():
        return closed
    return _without_numbers(closed.jaxpr, list(map(_own, closed.consts)))


def _own(constant: Any) -> Any:
    """Its owner may change a NumPy array while a pullback, or a running program, still needs it."""
    is_safe = _in_eager_call.get() or isinstance(constant, (jax.Array, jax.Ref, jax.core.Tracer))
    return constant if is_safe or constant.dtype == jax.dtypes.float0 else jnp.array(constant)


def _without_numbers(jaxpr: Any, constants: list[Any]) -> Any:
    """The integers that a loop starts with stay, since its trip count may follow from them."""
    numbers, equations = {}, []
    for equation in map(_with_numbers_outside, jaxpr.eqns):
        operands = list(equation.invars)
        for position, x in enumerate(operands):
            if type(x) is Literal and (is_inexact(x.aval) or equation.primitive.name != "while"):
                operands[position] = Var(x.aval)
                numbers[operands[position]] = x.val
        equations.append(equation.replace(invars=operands))
    jaxpr = jaxpr.replace(constvars=[*jaxpr.constvars, *numbers], eqns=equations)
    return ClosedJaxpr(jaxpr, [*constants, *numbers.values()])


def _with_numbers_outside(equation: JaxprEqn) -> JaxprEqn:
    """JAX does not compile a `jax.checkpoint` in an eager call, as it does a loop."""
    if NAMES.get(equation.primitive) != "remat2" or equation.effects:
        return equation
    body, numbers = separate_consts(_without_numbers(equation.params["jaxpr"], []))
    literals = [Literal(x, aval) for x, aval in zip(numbers, body.in_avals, strict=False)]
    if isinstance(flags := equation.params["prevent_cse"], tuple):
        flags = (False,) * len(literals) + flags
    params = equation.params | {"jaxpr": body.jaxpr, "prevent_cse": flags}
    return equation.replace(invars=[*literals, *equation.invars], params=params)
