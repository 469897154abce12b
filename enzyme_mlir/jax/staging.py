"""Makes a Python function one call of `Code`, whose operands are all the arrays that it uses."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial, wraps
from inspect import Signature
from typing import Any

import jax
from jax.extend.core import find_top_trace

from enzyme_mlir.jax.code import Code, Purpose
from enzyme_mlir.jax.effects.refs import Held
from enzyme_mlir.jax.equations import closures
from enzyme_mlir.jax.internals import separate_consts
from enzyme_mlir.jax.jaxprs import eager, pieces
from enzyme_mlir.jax.jaxprs.tracing import Positions, replaced
from enzyme_mlir.jax.lowering import lower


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
        with eager.tracing_a_call():
            closed, result = _trace(fun, args, kwargs)
        if pieces.has_foreign(closed.jaxpr):
            return result.filled(pieces.call_in_pieces(closed, partial(staged, change=change)))
        function, operands = separate_consts(eager.generalized(closed))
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


def _trace(fun: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Any, _Result]:
    found = []

    @wraps(fun, updated=())  # JAX's errors about tracers name this function.
    def computed() -> list[Any]:
        found.append(_Result(result := fun(*args, **kwargs)))
        closures.remember(find_top_trace(()))
        return [x for x in jax.tree.leaves(result) if isinstance(x, jax.core.Tracer)]

    vars(computed)["__signature__"] = Signature()
    return jax.make_jaxpr(computed)(), found.pop()
