"""Takes the prints, callbacks and checks out of a jaxpr, for when it runs a second time.

{ lambda x. let debug_print x; y = sin x in y }   ==>   { lambda x. let y = sin x in y }
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from enzyme_mlir.errors import Error
from enzyme_mlir.jax.internals import DropVar
from enzyme_mlir.jax.jaxprs.rewriting import map_jaxprs
from enzyme_mlir.jax.jaxprs.tracing import Traced, side_effects, title, traced, users_position

Choice = Callable[[JaxprEqn], bool]
"""Says which of the equations that act, and hold no others, are to stay."""
Function = Callable[..., Sequence[Any]]


def nothing(_: JaxprEqn) -> bool:
    return False


def silenced(function: Traced, kept: Choice = nothing) -> Traced:
    """An equation whose side effect gives results cannot be taken out, and is refused."""
    done: dict[Jaxpr, Jaxpr] = {}

    def change(old: Jaxpr) -> Jaxpr:
        if side_effects(old.effects) and old not in done:
            equations = [x for x in map(equation, old.eqns) if x is not None]
            done[old] = old.replace(eqns=equations, effects=_left(old.effects, equations))
        return done.get(old, old)

    def equation(old: JaxprEqn) -> JaxprEqn | None:
        if not (acting := side_effects(old.effects)):
            return old
        if hasattr(code := old.params.get("code"), "silenced"):
            params = {**old.params, "code": code.silenced(kept)}
            return old.replace(params=params, effects=_left(old.effects, [params["code"]]))
        if {x for inner in jaxprs_in_params(old.params) for x in inner.effects}.issuperset(acting):
            params = {name: map_jaxprs(value, change) for name, value in old.params.items()}
            return old.replace(params=params, effects=_left(old.effects, jaxprs_in_params(params)))
        if kept(old):
            return old
        if all(isinstance(x, DropVar) for x in old.outvars):
            return None
        problem = "it has a side effect that gives results, and would have to run again"
        raise Error(f"cannot repeat '{title(old)}': {problem}", users_position(old))

    return Traced(map_jaxprs(function.closed, change))


def _left(effects: Iterable[Any], parts: Iterable[Any]) -> frozenset[Any]:
    """Return `effects` with no side effects but those of `parts`."""
    gone = set(side_effects(effects)).difference(*(x.effects for x in parts))
    return frozenset(effects) - gone


def quietly(call: Function, kept: Choice = nothing) -> Function:
    """Return a Python function of arrays, silenced."""
    return lambda *given: silenced(traced(lambda: call(*given), ()), kept).call()
