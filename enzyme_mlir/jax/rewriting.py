"""Changes the equations of a jaxpr, at any depth."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Primitive
from jax.interpreters import mlir

from enzyme_mlir.jax.internals import debug_effect
from enzyme_mlir.jax.tracing import side_effects

Lowering = Callable[..., Sequence[Any]]
"""Takes JAX's lowering context and the operands, and returns the results."""
Params = dict[str, Any]

replaced_p = Primitive("enzyme_replaced")
replaced_p.multiple_results = True
replaced_p.def_effectful_abstract_eval(lambda *_, lowering, outputs, does: (outputs, does))
mlir.register_lowering(replaced_p, lambda ctx, *given, lowering, **_: lowering(ctx, *given))


def _map_jaxprs(value: Any, change: Callable[[Jaxpr], Jaxpr]) -> Any:
    """Apply `change` to the jaxprs that a parameter is or holds."""
    if isinstance(value, tuple):
        parts = [_map_jaxprs(part, change) for part in value]
        is_same = all(new is old for new, old in zip(parts, value, strict=True))
        return value if is_same else getattr(value, "_make", tuple)(parts)
    if isinstance(value, Jaxpr):
        return change(value)
    return value.replace(jaxpr=change(value.jaxpr)) if isinstance(value, ClosedJaxpr) else value


def _map_params(params: Params, change: Callable[[Jaxpr], Jaxpr]) -> Params:
    return {name: _map_jaxprs(value, change) for name, value in params.items()}


def _unordered(effects: Iterable[Any]) -> frozenset[Any]:
    """Our ops keep their order without JAX's tokens. It is enough that JAX drops none."""
    acting = side_effects(effects)
    return frozenset(debug_effect if x in acting else x for x in effects)


def with_lowering(equation: JaxprEqn, lowering: Lowering) -> JaxprEqn:
    """Return an equation that is lowered as we say, even after it has been traced again."""
    outputs, does = tuple(x.aval for x in equation.outvars), side_effects(equation.effects)
    params = {"lowering": lowering, "outputs": outputs, "does": _unordered(does)}
    names = equation.source_info.name_stack.extend(equation.primitive.name)
    named = equation.replace(source_info=equation.source_info.replace(name_stack=names))
    return named.replace(primitive=replaced_p, params=params, effects=params["does"])


def lowered_from(names: Iterable[str]) -> str | None:
    """Return the primitive that an op came from, given the names in its location."""
    paths = (x.removesuffix(f"/{replaced_p.name}") for x in names if not x.endswith(":"))
    return next((x.rpartition("/")[2] for x in paths), None)


def rewrite(closed: Any, choose: Callable[[JaxprEqn], Lowering | None]) -> Any:
    """Return `closed` with the lowerings that `choose` gives. JAX lowers the other equations."""
    done: dict[Jaxpr, Jaxpr] = {}

    def equation(old: JaxprEqn) -> JaxprEqn:
        if (lowering := choose(old)) is not None:
            return with_lowering(old, lowering)
        return old.replace(params=_map_params(old.params, change), effects=_unordered(old.effects))

    def change(old: Jaxpr) -> Jaxpr:
        if old not in done:
            equations = list(map(equation, old.eqns))
            done[old] = old.replace(eqns=equations, effects=_unordered(old.effects))
        return done[old]

    return _map_jaxprs(closed, change)


def only_acts(equation: JaxprEqn) -> bool:
    """Whether it is there for its side effects alone, as a print or a check is."""
    return bool(side_effects(equation.effects)) and not equation.outvars


def silenced(params: Params) -> Params:
    """Return the parameters of an equation, without the equations in them that only act."""

    def change(old: Jaxpr) -> Jaxpr:
        if not side_effects(old.effects):
            return old
        kept = [x.replace(params=silenced(x.params)) for x in old.eqns if not only_acts(x)]
        return old.replace(eqns=kept)

    return _map_params(params, change)
