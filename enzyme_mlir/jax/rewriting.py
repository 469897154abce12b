"""Replaces equations of a jaxpr, at any depth, by ones that are lowered as we say."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Primitive
from jax.interpreters import mlir

from enzyme_mlir.jax.tracing import side_effects

Lowering = Callable[..., Sequence[Any]]
"""Takes JAX's lowering context and the operands, and returns the results."""

replaced_p = Primitive("enzyme_replaced")
replaced_p.multiple_results = True
replaced_p.def_effectful_abstract_eval(lambda *_, lowering, outputs, does: (outputs, does))
mlir.register_lowering(replaced_p, lambda ctx, *given, lowering, **_: lowering(ctx, *given))


def rewrite(jaxpr: Any, choose: Callable[[JaxprEqn], Lowering | JaxprEqn]) -> Any:
    """Return `jaxpr` with the lowerings that `choose` gives. They survive being traced again.

    It may give an equation instead, which JAX lowers.
    """
    done: dict[int, Any] = {}
    kept: list[JaxprEqn] = []  # While these live, the keys of `done` are not reused.

    def equation(old: JaxprEqn) -> JaxprEqn:
        lowering = choose(old)
        if isinstance(lowering, JaxprEqn):
            kept.append(lowering)
            return old.replace(params={name: inside(x) for name, x in lowering.params.items()})
        outputs = tuple(x.aval for x in old.outvars)
        params = {
            "lowering": lowering,
            "outputs": outputs,
            "does": frozenset(side_effects(old.effects)),
        }
        return old.replace(primitive=replaced_p, params=params)

    def inside(parameter: Any) -> Any:
        if isinstance(parameter, tuple):
            parts = list(map(inside, parameter))
            if all(new is old for new, old in zip(parts, parameter, strict=True)):
                return parameter
            return getattr(parameter, "_make", tuple)(parts)
        if id(parameter) in done:
            return done[id(parameter)]
        if isinstance(parameter, Jaxpr):
            done[id(parameter)] = parameter.replace(eqns=list(map(equation, parameter.eqns)))
        elif isinstance(parameter, ClosedJaxpr):
            done[id(parameter)] = parameter.replace(jaxpr=inside(parameter.jaxpr))
        return done.get(id(parameter), parameter)

    return inside(jaxpr)
