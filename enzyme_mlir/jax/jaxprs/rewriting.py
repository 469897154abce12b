"""Changes the equations of a jaxpr, at any depth."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Primitive
from jax.interpreters import mlir

from enzyme_mlir.jax.devices.placing import as_whole
from enzyme_mlir.jax.internals import debug_effect, register_discharge_rule
from enzyme_mlir.jax.jaxprs.tracing import ref_positions, replaced, side_effects

Lowering = Callable[..., Sequence[Any]]
"""Takes JAX's lowering context and the operands, and returns the results."""

replaced_p = Primitive("enzyme_replaced")
replaced_p.multiple_results = True
replaced_p.def_effectful_abstract_eval(lambda *_, lowering, outputs, does: (outputs, does))
mlir.register_lowering(replaced_p, lambda ctx, *given, lowering, **_: lowering(ctx, *given))


@register_discharge_rule(replaced_p)
def _discharge(*given: Any, outputs: tuple[Any, ...], **params: Any) -> Any:
    """Give the contents of each Ref as a last result. JAX passes a context first, or two lists."""
    avals = getattr(given[0], "in_avals", given[0])
    refs, count = ref_positions(avals), len(outputs)
    outputs += tuple(avals[i].inner_aval for i in refs)
    found = replaced_p.bind(*given[-len(avals) :], outputs=outputs, **params)
    return replaced([None] * len(avals), refs, found[count:]), found[:count]


def map_jaxprs(value: Any, change: Callable[[Jaxpr], Jaxpr]) -> Any:
    """Apply `change` to the jaxprs that a parameter is or holds."""
    if isinstance(value, tuple):
        parts = [map_jaxprs(part, change) for part in value]
        is_same = all(new is old for new, old in zip(parts, value, strict=True))
        return value if is_same else getattr(value, "_make", tuple)(parts)
    if isinstance(value, Jaxpr):
        return change(value)
    return value.replace(jaxpr=change(value.jaxpr)) if isinstance(value, ClosedJaxpr) else value


def _unordered(effects: Iterable[Any]) -> frozenset[Any]:
    """Our ops keep their order without JAX's tokens. It is enough that JAX drops none."""
    acting = side_effects(effects)
    return frozenset(debug_effect if x in acting else x for x in effects)


def with_lowering(equation: JaxprEqn, lowering: Lowering) -> JaxprEqn:
    """Return an equation that is lowered as we say, even after it has been traced again."""
    outputs = tuple(as_whole(x.aval) for x in equation.outvars)
    does = side_effects(equation.effects)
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
        params = {name: map_jaxprs(value, change) for name, value in old.params.items()}
        return old.replace(params=params, effects=_unordered(old.effects))

    def change(old: Jaxpr) -> Jaxpr:
        if old not in done:
            equations = list(map(equation, old.eqns))
            done[old] = old.replace(eqns=equations, effects=_unordered(old.effects))
        return done[old]

    return map_jaxprs(closed, change)
