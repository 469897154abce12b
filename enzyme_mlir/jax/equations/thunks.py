"""Changes custom rules. JAX keeps each as a thunk, so the change waits until that is called."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import linear_util
from jax.extend.core import Jaxpr, JaxprEqn, Primitive, Var, find_top_trace
from jax.interpreters import ad, batching, mlir

from enzyme_mlir.jax.equations import closures
from enzyme_mlir.jax.jaxprs.primitives import holds
from enzyme_mlir.jax.jaxprs.rewriting import map_jaxprs
from enzyme_mlir.jax.jaxprs.tracing import bind, is_inexact, title

_THUNKS = frozenset({"jvp_jaxpr_fun", "fwd_jaxpr_thunk"})
"""The parameters that trace a derivative rule. Each gives a jaxpr, and then its constants."""

Change = Callable[[Jaxpr, Sequence[Any]], tuple[Jaxpr, Sequence[Any]]]


def _with_rules(equation: JaxprEqn, change: Change) -> JaxprEqn:
    def changed(thunk: Any) -> Any:
        def call(*zeros: bool) -> tuple[Any, ...]:
            rule, captured, *rest = thunk.call_wrapped(*zeros)
            return *change(rule, captured), *rest

        return linear_util.wrap_init(call, debug_info=thunk.debug_info)

    thunks = {name: changed(x) for name, x in equation.params.items() if name in _THUNKS}
    return equation.replace(params=equation.params | thunks) if thunks else equation


def mapping_captured(jaxpr: Jaxpr) -> Jaxpr:
    """Return `jaxpr` with rules that, once batched, have lanes on what they close over too."""

    def change(rule: Jaxpr, captured: Sequence[Any]) -> tuple[Jaxpr, Sequence[Any]]:
        return mapping_captured(rule), closures.with_lanes(captured, find_top_trace(()))

    return jaxpr.replace(eqns=[_with_rules(x, change) for x in jaxpr.eqns])


_fence_p = Primitive("enzyme_fence")
"""Gives its first operand, and refuses a derivative if one of the others has one."""


def _fence_jvp(operands: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    if any(type(x) is not ad.Zero for x in tangents[1:]):
        raise TypeError("a custom rule does not cover a value that its function closes over")
    return _fence_p.bind(*operands, **params), tangents[0]


def _batch_fence(_: Any, operands: Sequence[Any], axes: Sequence[Any], **params: Any) -> Any:
    return _fence_p.bind(*operands, **params), axes[0]


_fence_p.def_impl(lambda x, *_, title: x)
_fence_p.def_abstract_eval(lambda x, *_, title: x)
mlir.register_lowering(_fence_p, lambda _, x, *__, title: [x])
ad.primitive_jvps[_fence_p] = _fence_jvp
ad.primitive_transposes[_fence_p] = lambda seed, _, *rest, title: [seed, *[None] * len(rest)]
batching.fancy_primitive_batchers[_fence_p] = _batch_fence


def _closed_over(equation: JaxprEqn) -> list[int]:
    """Return the positions of the floats that a function with a custom JVP closes over."""
    count = equation.params["num_consts"] if "jvp_jaxpr_fun" in equation.params else 0
    if type(newer := equation.params.get("_prim", 0)).__name__ == "CustomJVPTraced":
        count = len(jax.tree.leaves(newer.in_avals[0]))
    return [i for i in range(count) if is_inexact(equation.invars[i].aval)]


def bind_fenced(equation: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    """Apply `equation`, with a fence after each `custom_jvp` whose function closes over floats.

    JAX would drop their derivatives. When it binds such a call, it forgets which operands they are.
    """
    results = bind(equation.primitive, operands, _fenced_inside(equation).params)
    if closed_over := [operands[i] for i in _closed_over(equation)]:
        return [_fence_p.bind(x, *closed_over, title=title(equation)) for x in results]
    return results


def _fenced_inside(equation: JaxprEqn) -> JaxprEqn:
    def body(jaxpr: Jaxpr) -> Jaxpr:
        return _fenced(jaxpr) if holds(jaxpr, lambda x: bool(_closed_over(x))) else jaxpr

    if _THUNKS.isdisjoint(equation.params):
        return equation.replace(params={x: map_jaxprs(y, body) for x, y in equation.params.items()})
    return _with_rules(equation, lambda rule, captured: (_fenced(rule), captured))


def _fenced(jaxpr: Jaxpr) -> Jaxpr:
    equations = []
    for equation in map(_fenced_inside, jaxpr.eqns):
        if closed_over := [equation.invars[i] for i in _closed_over(equation)]:
            results, params = [Var(x.aval) for x in equation.outvars], {"title": title(equation)}
            fence = equation.replace(primitive=_fence_p, params=params, effects=frozenset())
            equations.append(equation.replace(outvars=results))
            for inner, outer in zip(results, equation.outvars, strict=True):
                equations.append(fence.replace(invars=[inner, *closed_over], outvars=[outer]))
        else:
            equations.append(equation)
    return jaxpr.replace(eqns=equations)
