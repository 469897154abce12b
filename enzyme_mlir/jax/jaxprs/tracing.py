"""Python functions as traced functions of flat arrays."""

from __future__ import annotations

import sysconfig
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from traceback import walk_stack
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import linear_util
from jax.extend.core import ClosedJaxpr, DebugInfo, JaxprEqn, Primitive, jaxprs_in_params
from jax.interpreters import mlir
from jax.interpreters.partial_eval import trace_to_jaxpr_dynamic

from enzyme_mlir.dialect import jaxlib
from enzyme_mlir.errors import Error, Position
from enzyme_mlir.jax.internals import NamedAxisEffect, checks_variance

Aval = Any
"""JAX's description of an array: its shape, dtype and sharding."""
Positions = tuple[int, ...]

_NO_MESH = jax.sharding.AbstractMesh((), ())
_outer_axes = ContextVar("manual axes around a shard_map", default=frozenset[Any]())
_UNNAMED = DebugInfo("enzyme", "<lambda>", None, None)
_LIBRARIES = (
    sysconfig.get_path("purelib"),
    sysconfig.get_path("stdlib"),
    str(Path(__file__).parents[2]),
)


@dataclass(frozen=True, eq=False)
class Traced:
    """A function of arrays. The constants of its jaxpr are what it closes over."""

    closed: Any

    @property
    def inputs(self) -> Sequence[Aval]:
        return self.closed.in_avals

    @property
    def outputs(self) -> Sequence[Aval]:
        return self.closed.out_avals

    def call(self, *given: Any) -> list[Any]:
        return jax.core.eval_jaxpr(self.closed.jaxpr, self.closed.consts, *given)


def traced(call: Callable[..., Sequence[Any]], inputs: Sequence[Aval]) -> Traced:
    """`jax.make_jaxpr` would do, but sets up a whole `jit` for each rule of each eager call."""
    flat = linear_util.wrap_init(lambda *given: jax.tree.leaves(call(*given)), debug_info=_UNNAMED)
    jaxpr, _, constants = trace_to_jaxpr_dynamic(flat, inputs)
    return Traced(ClosedJaxpr(jaxpr, constants))


def ref_positions(avals: Sequence[Aval]) -> Positions:
    return tuple(i for i, x in enumerate(avals) if isinstance(x, jax.ref.AbstractRef))


def by_value(function: Traced, returned: Sequence[int]) -> Traced:
    """Return `function` on the contents of its Refs. Those of some are its last results."""
    positions = ref_positions(function.inputs)

    def call(*given: Any) -> list[Any]:
        operands = replaced(given, positions, [jax.new_ref(given[i]) for i in positions])
        return [*function.call(*operands), *(jax.freeze(operands[i]) for i in returned)]

    inputs = [x.inner_aval if i in positions else x for i, x in enumerate(function.inputs)]
    return traced(call, inputs) if positions else function


def bind(primitive: Primitive, operands: Sequence[Any], params: dict[str, Any]) -> list[Any]:
    """Apply a primitive with the parameters of an equation."""
    results = primitive.bind(*operands, **primitive.get_bind_params(params))
    return list(results) if primitive.multiple_results else [results]


def title(equation: JaxprEqn) -> str:
    """Return what a message calls an equation: its primitive, and any function that it wraps."""
    name, params = equation.primitive.name, equation.params
    if name == "enzyme_fence":
        return str(params["title"])
    if "_prim" in params:
        return type(params["_prim"]).__name__
    if "call_jaxpr" in params:
        return f"{name} of {next(jaxprs_in_params(params)).debug_info.func_name}"
    return name


def users_position(equation: JaxprEqn | None = None, inner: Sequence[Position] = ()) -> Position:
    """Return the innermost frame in no library. JAX cuts its tracebacks, so ours comes last."""
    origin = equation.source_info.traceback if equation else None
    frames = [
        *inner,
        *(Position(x.file_name, x.line_num, 1) for x in (origin.frames if origin else ())),
        *(Position(x.f_code.co_filename, line, 1) for x, line in walk_stack(None)),
    ]
    own = (x for x in frames if not any(map(Path(x.file).is_relative_to, _LIBRARIES)))
    return next(own, frames[0])


def side_effects(effects: Iterable[Any]) -> list[Any]:
    """JAX also counts it as an effect to use a named axis, or a reference of one's own."""
    return [x for x in mlir.lowerable_effects.filter_in(effects) if type(x) is not NamedAxisEffect]


def require_static(shape: Sequence[Any]) -> None:
    """Refuse the symbolic dimensions of `jax.export`."""
    if any(map(jax.export.is_symbolic_dim, shape)):
        message = f"cannot transform a function for the symbolic shape {tuple(shape)}"
        raise Error(message, users_position())


def tensor_type(aval: Aval) -> jaxlib.JaxlibObject:
    require_static(aval.shape)
    if is_key(aval):
        aval = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(aval.shape, aval.dtype))
    return jaxlib.tensor_type(aval.shape, aval.dtype)


@contextmanager
def residuals_for(equation: JaxprEqn) -> Iterator[None]:
    """JAX cannot pass a residual out of a nested `shard_map` if it varies over an outer axis.

    The outer body is our code, which has no use for that part of the type.
    """
    outer = jax.sharding.get_abstract_mesh().manual_axes
    token = _outer_axes.set(frozenset(outer if equation.primitive.name == "shard_map" else ()))
    try:
        yield
    finally:
        _outer_axes.reset(token)


def residual_aval(shape: Sequence[int], element: str) -> Aval:
    """Return the type of a value that JAX only passes on. It may differ from device to device.

    Without a mesh in its type, XLA chooses how to split it. With one, it would be gathered.
    """
    mesh = jax.sharding.get_abstract_mesh()
    sharding = jax.NamedSharding(mesh if mesh.manual_axes else _NO_MESH, jax.P())
    aval = jax.core.ShapedArray(tuple(shape), _dtypes()[element], sharding=sharding)
    varying = frozenset(mesh.manual_axes if checks_variance.value else ()) - _outer_axes.get()
    return aval.update(manual_axis_type=aval.mat.update(varying=varying))


def element_name(aval: Aval) -> str:
    """Return the name of its element type in MLIR."""
    return next(name for name, dtype in _dtypes().items() if dtype == aval.dtype)


@cache
def _dtypes() -> dict[str, Any]:
    """Return the dtypes by the names of their element types in MLIR. `int1` is "i1" too."""
    known = {jnp.dtype(x) for x in vars(jnp).values() if isinstance(x, type(jnp.float32))}
    with mlir.make_ir_context():
        return {str(mlir.dtype_to_ir_type(x)): x for x in known} | {"i1": jnp.dtype(bool)}


def is_inexact(aval: Aval) -> bool:
    return bool(jnp.issubdtype(aval.dtype, jnp.inexact))


def is_key(aval: Aval) -> bool:
    return bool(jnp.issubdtype(aval.dtype, jax.dtypes.prng_key))


def is_complex(aval: Aval) -> bool:
    return bool(jnp.issubdtype(aval.dtype, jnp.complexfloating))


def conjugate(x: Any) -> Any:
    """Turn a cotangent of JAX's into an adjoint of ours, or back."""
    return jnp.conj(x) if is_complex(jax.typeof(x)) else x


def inexact_positions(avals: Sequence[Aval]) -> Positions:
    return tuple(position for position, aval in enumerate(avals) if is_inexact(aval))


def replaced(values: Sequence[Any], positions: Sequence[int], others: Sequence[Any]) -> list[Any]:
    """Return `values` with `others` at these positions."""
    found = dict(zip(positions, others, strict=True))
    return [found.get(position, value) for position, value in enumerate(values)]


def without(values: Sequence[Any], positions: Sequence[int]) -> list[Any]:
    return [value for position, value in enumerate(values) if position not in positions]
