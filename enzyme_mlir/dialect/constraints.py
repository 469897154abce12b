"""The kinds of type that the ops' operands and results are declared with."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from mlir import ir

from enzyme_mlir.ir import types

_NUMBERS = (ir.FloatType, ir.IntegerType, ir.IndexType, ir.ComplexType, ir.VectorType)


class Constraint(NamedTuple):
    summary: str
    holds: Callable[[ir.Type], bool]


def held_type(type_: ir.Type, container: str) -> ir.Type | None:
    """Return `t` if the type is a well-formed `!enzyme.<container><t>`."""
    if not isinstance(type_, ir.OpaqueType) or type_.dialect_namespace != "enzyme":
        return None
    name, _, rest = type_.data.partition("<")
    # MLIR aborts when asked to parse an empty text.
    if name != container or not rest[:-1].strip():
        return None
    try:
        return ir.Type.parse(rest[:-1], type_.context)
    except ir.MLIRError:
        return None


def can_carry_lanes(type_: ir.Type) -> bool:
    """Whether there is a type for several values of this one."""
    while (inner := held_type(type_, "Cache") or types.element(type_)) != type_:
        type_ = inner
    return isinstance(type_, _NUMBERS)


INDEX = Constraint("index", lambda t: isinstance(t, ir.IndexType))
INTEGER_LIKE = Constraint(
    "an integer or index",
    lambda t: isinstance(types.element_or_self(t), (ir.IntegerType, ir.IndexType)),
)
NUMERIC = Constraint(
    "a scalar, a vector or a ranked tensor", lambda t: isinstance(t, _NUMBERS) or types.is_tensor(t)
)
TENSOR = Constraint("a ranked tensor", types.is_tensor)
MEMREF = Constraint("a ranked memref", types.is_memref)
STACK = Constraint("!enzyme.Cache<type>", lambda t: held_type(t, "Cache") is not None)
SLOT = Constraint("!enzyme.Gradient<type>", lambda t: held_type(t, "Gradient") is not None)
STACK_OR_SLOT = Constraint(
    f"{STACK.summary} or {SLOT.summary}", lambda t: STACK.holds(t) or SLOT.holds(t)
)
