"""Makes a Python function one call of `Code`, whose operands are all the arrays that it uses."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import replace
from functools import partial, wraps
from typing import Any

import jax
from jax.extend.core import Literal, Var, find_top_trace, unsafe_am_i_under_a_jit_DO_NOT_USE

from enzyme_mlir.jax import closures, pieces
from enzyme_mlir.jax.code import Code, Purpose
from enzyme_mlir.jax.internals import separate_consts
from enzyme_mlir.jax.lowering import lower
from enzyme_mlir.jax.refs import Held
from enzyme_mlir.jax.tracing import Positions, is_inexact, replaced

_in_eager_call = ContextVar("in an eager call", default=False)


def staged(
    fun: Callable[..., Any],
    has_aux: bool = False,
    change: Callable[[Code], Code] = lambda x: x,
    purpose: Purpose = Purpose.ANY,
) -> Callable[..., Any]:
    """Return `fun` as `Code`, after a `change`. It is traced at each call, as JAX's would be.

    With `has_aux`, the transformation that calls it leaves its second result alone.
    """

    @wraps(fun, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        caller = find_top_trace(())
        if pieces.has_symbolic_lanes(caller):
            return fun(*args, **kwargs)
        is_eager = _in_eager_call.get() or not unsafe_am_i_under_a_jit_DO_NOT_USE()
        token = _in_eager_call.set(is_eager)
        try:
            closed, result = _trace(lambda: fun(*args, **kwargs))
        finally:
            _in_eager_call.reset(token)
        if pieces.has_foreign(closed.jaxpr):
            return result.filled(pieces.call_in_pieces(closed, partial(staged, change=change)))
        function, operands = separate_consts(closed)
        if is_eager:
            function, numbers = _without_numbers(function)
            operands = [*operands, *numbers]
        held = Held(function, operands, caller)
        code = change(lower(held.pure)[0])
        # If no operand varies, the call goes straight on to the next transformation.
        if any(getattr(x, "_trace", None) is caller for x in operands):
            code = replace(code, auxiliary=result.auxiliary() if has_aux else (), purpose=purpose)
        return result.filled(held.call(code))

    return call


class _Result:
    """What a function returned, with holes for the values that it computed."""

    def __init__(self, result: Any) -> None:
        leaves, self.tree = jax.tree.flatten(result)
        self.holes = [i for i, x in enumerate(leaves) if isinstance(x, jax.core.Tracer)]
        self.others = replaced(leaves, self.holes, [None] * len(self.holes))

    def auxiliary(self) -> Positions:
        first = sum(x.num_leaves for x in self.tree.children()[:1])
        return tuple(i for i, leaf in enumerate(self.holes) if leaf >= first)

    def filled(self, values: list[Any]) -> Any:
        return self.tree.unflatten(replaced(self.others, self.holes, values))


def _trace(function: Callable[[], Any]) -> tuple[Any, _Result]:
    found = []

    def computed() -> list[Any]:
        found.append(_Result(result := function()))
        closures.remember(find_top_trace(()))
        return [x for x in jax.tree.leaves(result) if isinstance(x, jax.core.Tracer)]

    return jax.make_jaxpr(computed)(), found.pop()


def _without_numbers(closed: Any) -> tuple[Any, list[Any]]:
    """Make inputs of the numbers in a function, which may differ from one eager call to the next.

    The integers that a loop starts with stay, since its trip count may follow from them.
    """
    jaxpr, numbers, equations = closed.jaxpr, {}, []
    for equation in jaxpr.eqns:
        operands = list(equation.invars)
        for position, x in enumerate(operands):
            if type(x) is Literal and (is_inexact(x.aval) or equation.primitive.name != "while"):
                operands[position] = Var(x.aval)
                numbers[operands[position]] = x.val
        equations.append(equation.replace(invars=operands))
    jaxpr = jaxpr.replace(invars=[*jaxpr.invars, *numbers], eqns=equations)
    return closed.replace(jaxpr=jaxpr), list(numbers.values())
