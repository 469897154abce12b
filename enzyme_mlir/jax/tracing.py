"""Python functions as traced functions of flat arrays."""

from __future__ import annotations

import sysconfig
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from traceback import walk_stack
from typing import Any

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, jaxprs_in_params
from jax.interpreters import mlir
from mlir import ir

from enzyme_mlir.dialect import jaxlib
from enzyme_mlir.errors import Error, Position, positions_in
from enzyme_mlir.jax.internals import NamedAxisEffect

Aval = Any
"""JAX's description of an array: its shape, dtype and sharding."""

_LIBRARIES = (
    sysconfig.get_path("purelib"),
    sysconfig.get_path("stdlib"),
    str(Path(__file__).parents[1]),
)


@dataclass(frozen=True, eq=False)
class Traced:
    """A function of arrays that refers to no others."""

    closed: Any
    """Its jaxpr as first traced: tracing that again would lose what a custom rule closes over."""
    inputs: Sequence[Aval]
    captured: int = 0
    """How many of the inputs come first, in place of the constants of `closed`."""

    @property
    def outputs(self) -> Sequence[Aval]:
        return self.closed.out_avals

    def call(self, *given: Any) -> list[Any]:
        constants = given[: self.captured] or self.closed.consts
        return jax.core.eval_jaxpr(self.closed.jaxpr, constants, *given[self.captured :])


def of_jaxpr(closed: Any) -> Traced:
    if any(isinstance(x, jax.core.Tracer) for x in closed.consts):
        raise TypeError("its rule closes over a traced value; pass that as an argument")
    return Traced(closed, closed.in_avals)


def traced(call: Callable[..., Sequence[Any]], inputs: Sequence[Aval]) -> Traced:
    return of_jaxpr(jax.make_jaxpr(call)(*inputs))


def trace(function: Callable[..., Any], arguments: Sequence[Any]) -> tuple[Traced, list[Any], Any]:
    """Return the traced function, the arrays that it captured, and the structure of its result.

    The captured arrays become its first inputs.
    """
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    for equation in closed.jaxpr.eqns:
        if effects := list(mlir.lowerable_effects.filter_in(equation.effects)):
            problem = f"cannot transform '{title(equation)}', which has side effects: {effects[0]}"
            raise Error(problem, users_position(equation))
    captured = list(closed.consts)
    inputs = [*map(jax.typeof, captured), *closed.in_avals]
    return Traced(closed, inputs, len(captured)), captured, jax.tree.structure(shapes)


def applied(equation: JaxprEqn) -> Traced:
    """Return the function that one equation applies."""
    primitive, origin = equation.primitive, equation.source_info.traceback

    def call(*operands: Any) -> Sequence[Any]:
        with source_info_util.user_context(origin), equation.ctx.manager:
            results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
        return list(results) if primitive.multiple_results else [results]

    return traced(call, [x.aval for x in equation.invars])


def title(equation: JaxprEqn) -> str:
    """Return what a message calls an equation: its primitive, and any function that it wraps."""
    name, params = equation.primitive.name, equation.params
    if "_prim" in params:
        return type(params["_prim"]).__name__
    if "call_jaxpr" in params:
        return f"{name} of {next(jaxprs_in_params(params)).debug_info.func_name}"
    return name


def users_position(
    equation: JaxprEqn | None = None, location: ir.Location | None = None
) -> Position:
    """Return the innermost frame in no library. JAX cuts its tracebacks, so ours comes last."""
    origin = equation.source_info.traceback if equation else None
    frames = [
        *(positions_in(location) if location else ()),
        *(Position(x.file_name, x.line_num, 1) for x in (origin.frames if origin else ())),
        *(Position(x.f_code.co_filename, line, 1) for x, line in walk_stack(None)),
    ]
    own = (x for x in frames if not any(map(Path(x.file).is_relative_to, _LIBRARIES)))
    return next(own, frames[0])


def side_effects(effects: Iterable[Any]) -> list[Any]:
    """JAX also counts it as an effect to use a named axis, or a reference of one's own."""
    return [x for x in mlir.lowerable_effects.filter_in(effects) if type(x) is not NamedAxisEffect]


def tensor_type(aval: Aval) -> jaxlib.JaxlibObject:
    if jnp.issubdtype(aval.dtype, jax.dtypes.prng_key):
        aval = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(aval.shape, aval.dtype))
    return jaxlib.tensor_type(aval.shape, aval.dtype)


def is_inexact(aval: Aval) -> bool:
    return bool(jnp.issubdtype(aval.dtype, jnp.inexact))


def is_complex(aval: Aval) -> bool:
    return bool(jnp.issubdtype(aval.dtype, jnp.complexfloating))


def conjugate(x: Any) -> Any:
    """Turn a cotangent of JAX's into an adjoint of ours, or back."""
    return jnp.conj(x) if is_complex(jax.typeof(x)) else x


def no_tangent(shape: Sequence[int]) -> Any:
    """Return what JAX takes for the derivative of integers."""
    return np.zeros(shape, jax.dtypes.float0)


def with_lanes(aval: Aval, count: int) -> Aval:
    return jax.extend.core.unmapped_aval(count, 0, aval)


def inexact_positions(avals: Sequence[Aval]) -> list[int]:
    return [position for position, aval in enumerate(avals) if is_inexact(aval)]


def replaced(values: Sequence[Any], positions: Sequence[int], others: Sequence[Any]) -> list[Any]:
    """Return `values` with `others` at these positions."""
    found = dict(zip(positions, others, strict=True))
    return [found.get(position, value) for position, value in enumerate(values)]
