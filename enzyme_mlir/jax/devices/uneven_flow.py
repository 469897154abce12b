"""Moves sums over devices out of the loops and branches that not every device runs alike.

A `pvary` does nothing, but its transpose is a `psum`, for which all the devices must arrive.

while x < 1:  # x varies, w does not           v = pvary w
  x = x * pvary w                       ==>    while x < 1:
                                                 x = x * v

The types inside stay as they are. Instead, the rules of its calls leave out their sums.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence, Set
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import jax
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, Primitive
from jax.extend.core.primitives import closed_call_p
from jax.interpreters import ad, batching, mlir

from enzyme_mlir.jax.code import Code, code_p
from enzyme_mlir.jax.devices.placing import named_axes
from enzyme_mlir.jax.equations.opaque import Opaque, Variant
from enzyme_mlir.jax.jaxprs.primitives import is_transparent, nested
from enzyme_mlir.jax.jaxprs.rewriting import map_jaxprs
from enzyme_mlir.jax.jaxprs.tracing import bind, is_inexact, traced

Axes = Set[Hashable]
Lower = Callable[[Any], tuple[Code, list[Any]]]


def hoist_sums(closed: Any, lower: Lower) -> Any:
    """Return `closed` with each such loop or branch as `Code`, which `lower` makes."""

    def equation(old: JaxprEqn) -> JaxprEqn:
        if not is_transparent(old) or not any(map(_uneven_axes, [old, *nested(old)])):
            return old
        new = old.replace(params={key: map_jaxprs(x, change) for key, x in old.params.items()})
        return _hoisted(new, axes, lower) if (axes := _uneven_axes(old)) else new

    def change(old: Jaxpr) -> Jaxpr:
        equations = list(map(equation, old.eqns))
        is_same = all(x is y for x, y in zip(equations, old.eqns, strict=True))
        return old if is_same else old.replace(eqns=equations)

    return map_jaxprs(closed, change) if jax.sharding.get_abstract_mesh().manual_axes else closed


def _invariant(atom: Any, axes: Axes) -> Axes:
    """Return those of `axes` over which the cotangent of a value is a sum over devices."""
    aval = atom.aval
    if not is_inexact(aval):
        return set()
    return axes - aval.mat.varying - aval.mat.reduced - aval.mat.unreduced


def _any_invariant(atoms: Sequence[Any], axes: Axes) -> Axes:
    return {axis for atom in atoms for axis in _invariant(atom, axes)}


def _innermost(equation: JaxprEqn) -> Iterator[JaxprEqn]:
    """Yield the equations inside, but for those that only hold others."""
    for x in nested(equation):
        if x.primitive is code_p:
            calls = [call.equation for call in x.params["code"].calls]
            yield from (y for call in calls for y in [call, *_innermost(call)])
        elif not is_transparent(x):
            yield x


def _uneven_axes(equation: JaxprEqn) -> Axes:
    """Return the axes along which devices may part ways, while they share a number."""
    if not all(isinstance(x.aval, jax.core.ShapedArray) for x in equation.invars):
        return set()
    if equation.primitive.name == "while":
        axes = equation.params["cond_jaxpr"].out_avals[0].mat.varying
    elif equation.primitive.name == "cond":
        axes = equation.invars[0].aval.mat.varying
    else:
        return set()
    axes = _any_invariant(equation.invars, axes)
    # If it has a collective, then the devices do not part ways, whatever the types say.
    return axes and axes - _collective_axes(equation)


def _collective_axes(equation: JaxprEqn) -> Axes:
    leaves = (x for x in _innermost(equation) if not any(nested(x)))
    return {axis for x in leaves if x.primitive.name != "axis_index" for axis in named_axes(x)}


def _hoisted(equation: JaxprEqn, axes: Axes, lower: Lower) -> JaxprEqn:
    # A backward rule may have a sum of its own, and may not be linear in its cotangent.
    ruled = [x for x in _innermost(equation) if x.primitive.name == "custom_vjp_call"]
    is_ruled = any(_any_invariant([*x.invars, *x.outvars], axes) for x in ruled)
    if equation.primitive.name == "cond":
        axes -= _any_invariant(equation.outvars, axes)
        if is_ruled or not axes:
            return equation  # As in JAX, this is right if the devices do agree.

    def call(*operands: Any) -> list[Any]:
        pairs = zip(operands, equation.invars, strict=True)
        shared = [(x, tuple(sorted(_invariant(atom, axes), key=str))) for x, atom in pairs]
        results = code(*constants, *(jax.lax.pcast(*x, to="varying") for x in shared))
        return [
            _irreversible_p.bind(x)
            if _invariant(atom, axes) or (is_ruled and is_inexact(atom.aval))
            else x
            for x, atom in zip(results, equation.outvars, strict=True)
        ]

    kinds = [x.aval for x in equation.invars]
    with equation.ctx.manager, source_info_util.user_context(equation.source_info.traceback):
        whole = traced(lambda *x: bind(equation.primitive, x, equation.params), kinds)
        code, constants = lower(whole.closed)
        code = replace(code, calls=[_local(axes, x) for x in code.calls])
        params = {"call_jaxpr": traced(call, kinds).closed}
    return equation.replace(primitive=closed_call_p, params=params)


def _local(axes: Axes, call: Opaque) -> Opaque:
    atoms = [*call.equation.invars, *call.equation.outvars]
    return _Local(call, axes) if _any_invariant(atoms, axes) else call


class _Local(Variant):
    """A call in which each device has its own term of the cotangent of a shared number."""

    def __init__(self, origin: Opaque, axes: Axes) -> None:
        equation, function = origin.equation, origin.function
        if equation.primitive.name == "psum_invariant":
            rest = tuple(x for x in equation.params["axes"] if x not in axes)
            summed = partial(equation.primitive.bind, axes=rest) if rest else lambda x: x
            function = traced(lambda x: [summed(x)], function.inputs)
        elif axes & _collective_axes(equation):
            raise origin.refusal("transform", "it sums over devices that may not all run it")
        super().__init__(origin, function)
        self._origin, self._uneven = origin, axes

    def descendant(self, call: Opaque) -> Opaque:
        return _Local(self._origin.descendant(call), self._uneven)

    def heir(self, call: Opaque) -> Opaque:
        return self._origin.heir(call)

    def ask(self, what: str, rule: Callable[..., Any], *arguments: Hashable) -> Any:
        return self._origin.ask(what, rule, *arguments)


def _refuse(*_: Any) -> NoReturn:
    raise TypeError(
        "its trip count may differ among devices, so use jax.lax.pcast to make varying what it"
        " carries, and what it passes to a custom_vjp"
    )


_irreversible_p = Primitive("while_loop")
"""An identity that has no transpose."""
_irreversible_p.def_abstract_eval(lambda x: x)
mlir.register_lowering(_irreversible_p, lambda _, x: [x])
ad.deflinear2(_irreversible_p, _refuse)
batching.defvectorized(_irreversible_p)
