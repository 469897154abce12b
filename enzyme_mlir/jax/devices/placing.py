"""What an equation or a type has to do with several devices."""

from __future__ import annotations

from collections.abc import Hashable

from jax import P
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn
from jax.sharding import Sharding

from enzyme_mlir.jax.internals import NAMES, NamedAxisEffect, prim_requires_devices_during_lowering
from enzyme_mlir.jax.jaxprs.tracing import Aval

_PLACING = frozenset({"device_put", "sharding_constraint"})
_RETYPING = frozenset(
    "layout_constraint preduced pvary reduced_vary_cast reshard vary_unreduced_cast".split()
)


def encloses(equation: JaxprEqn) -> bool:
    """Whether it is a `shard_map`, or a `jit` that says where its operands or results lie."""
    name, params = NAMES.get(equation.primitive), equation.params
    if name == "jit":
        shardings = [*params["in_shardings"], *params["out_shardings"]]
        return any(isinstance(x, Sharding) for x in shardings) or has_partial(equation)
    return name == "shard_map"


def places(equation: JaxprEqn) -> bool:
    """Whether it may say which devices the program runs on, or must know them to be lowered."""
    return (
        encloses(equation)
        or equation.primitive.name in _PLACING
        or equation.primitive in prim_requires_devices_during_lowering
    )


def spans_devices(equation: JaxprEqn) -> bool:
    """Whether it moves data between devices or lanes, or says where the data lies.

    A guard on such an equation would add collectives, or give each device an answer of its own.
    """
    name = equation.primitive.name.removesuffix("_p")
    is_collective = bool(named_axes(equation)) or has_partial(equation)
    return is_collective or encloses(equation) or name in _PLACING | _RETYPING


def without_sources(equation: JaxprEqn) -> JaxprEqn:
    """Outside `jit`, a `device_put` notes where its operand was. One program cannot go back."""
    if NAMES.get(equation.primitive) != "device_put":
        return equation
    sources = tuple(None if isinstance(x, Sharding) else x for x in equation.params["srcs"])
    return equation.replace(params=equation.params | {"srcs": sources})


def has_partial(equation: JaxprEqn) -> bool:
    return any(is_partial(x.aval) for x in [*equation.invars, *equation.outvars])


def named_axes(equation: JaxprEqn) -> set[Hashable]:
    return {x.name for x in equation.effects if type(x) is NamedAxisEffect}


def is_partial(aval: Aval) -> bool:
    """Whether each device holds a term of a sum: of the value, or else of its cotangent."""
    if not isinstance(aval, ShapedArray):
        return False
    return bool(aval.sharding.spec.unreduced or aval.sharding.spec.reduced or aval.mat.unreduced)


def as_whole(aval: Aval) -> Aval:
    """Return the type without its unreduced axes. JAX would lower more for those than our op."""
    if not is_partial(aval):
        return aval
    spec = P(*getattr(aval.sharding.spec, "partitions", aval.sharding.spec))
    varying = type(aval.mat)(varying=aval.mat.varying)
    return aval.update(sharding=aval.sharding.update(spec=spec), manual_axis_type=varying)
