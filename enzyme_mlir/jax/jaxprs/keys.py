"""Keys that are equal for jaxprs that are written alike, so that work on one serves the other."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import fields, is_dataclass
from types import BuiltinMethodType, FunctionType, MethodType
from typing import Any

import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal
from jax.tree_util import PyTreeDef

from enzyme_mlir.jax.internals import weakref_lru_cache

_RULES = frozenset("bwd fwd_jaxpr_thunk jvp_jaxpr_fun out_trees rule transpose_thunk".split())
"""The parameters in which JAX keeps custom rules. They are new each time a function is traced."""


class Key:
    """A tuple that is hashed only once. It may stand for a `subject`, which is not compared."""

    def __init__(self, *parts: Hashable, subject: Any = None) -> None:
        self.parts, self.subject, self._hash = parts, subject, hash(parts)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Key) and self._hash == other._hash and self.parts == other.parts


def of_jaxpr(jaxpr: Jaxpr, of_equation: Callable[[JaxprEqn], Hashable]) -> Key:
    """Return a key of the types and the data flow, with what `of_equation` says of each step."""
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    numbers: dict[Any, Hashable] = {x: number for number, x in enumerate(inputs)}

    def read(atoms: list[Any]) -> tuple[Hashable, ...]:
        return tuple(
            (x.aval, _of_array(x.val)) if type(x) is Literal else numbers[x] for x in atoms
        )

    steps = []
    for step, equation in enumerate(jaxpr.eqns):
        outputs = tuple(x.aval for x in equation.outvars)
        steps.append((of_equation(equation), read(equation.invars), outputs))
        numbers.update((x, (step, i)) for i, x in enumerate(equation.outvars))
    return Key(tuple(x.aval for x in inputs), *steps, read(jaxpr.outvars))


def of_operation(equation: JaxprEqn, of_body: Callable[[Jaxpr], Hashable]) -> Hashable:
    """Return a key of a primitive and its parameters, with what `of_body` says of their jaxprs."""
    is_custom = equation.primitive.name.startswith(("custom_", "linear_call"))
    params = [x for x in equation.params.items() if not (is_custom and x[0] in _RULES)]
    found = ((x, _of_callback(y) if x == "callback" else of_value(y, of_body)) for x, y in params)
    return equation.primitive, equation.ctx, *found


def _of_callback(value: Any) -> Hashable:
    """A lambda is made anew at each trace, and so is the wrapper that JAX puts around it.

    Two of a user's functions are the same if they share their code and their variables.
    """
    if is_dataclass(value) and type(value).__module__.startswith("jax."):
        return tuple(_of_callback(getattr(value, x.name)) for x in fields(value))
    if isinstance(value, FunctionType) and not (value.__defaults__ or value.__kwdefaults__):
        cells = value.__closure__ or ()
        if value.__globals__.get("__name__", "").startswith("jax."):
            return value.__code__, *(_of_callback(cell.cell_contents) for cell in cells)
        return value.__code__, *map(_identity, [value.__globals__, *cells])
    is_plain = isinstance(value, (PyTreeDef, BuiltinMethodType, MethodType))
    return value if is_plain else () if type(value) is dict and not value else _identity(value)


def _identity(value: Any) -> Key:
    """The key keeps the value alive, so that no other gets its address."""
    return Key(id(value), subject=value)


def of_value(value: Any, of_body: Callable[[Jaxpr], Hashable]) -> Hashable:
    if isinstance(value, ClosedJaxpr):
        return of_body(value.jaxpr), *map(_of_array, value.consts)
    if isinstance(value, Jaxpr):
        return of_body(value)
    if isinstance(value, tuple):
        return tuple(of_value(x, of_body) for x in value)
    return _of_array(value) if isinstance(value, (float, complex)) else Key(value.__class__, value)


def _of_array(value: Any) -> Hashable:
    """A JAX array never changes, and may be large or far away."""
    if hasattr(value, "sharding") or hasattr(value, "_trace"):
        return _identity(value)
    array = np.asarray(value)
    return array.dtype, array.shape, array.tobytes()


@weakref_lru_cache
def of_behaviour(jaxpr: Jaxpr) -> Key:
    """Return a key of what `jaxpr` does when it runs, whatever its derivatives are."""
    return of_jaxpr(jaxpr, lambda equation: of_operation(equation, of_behaviour))
