"""Reads each kind of attribute into a Python value, or refuses it at its op."""

from __future__ import annotations

import enum
import re
from collections.abc import Callable, Iterable
from typing import TypeVar

from mlir import ir

from enzyme_mlir.dialect.view import invalid
from enzyme_mlir.errors import Error
from enzyme_mlir.ir.types import DYNAMIC

_A = TypeVar("_A", bound=ir.Attribute)
_E = TypeVar("_E", bound=enum.Enum)

_ACTIVITY = re.compile(r"#enzyme(?:<\s*activity\s+|\.activity<|<activity<)\s*(\w+)\s*>+")


def _wrong(op: ir.Operation, name: str, expected: str) -> Error:
    return invalid(op, f"attribute '{name}' must be {expected}, not {op.attributes[name]}")


def _typed(op: ir.Operation, name: str, class_: type[_A], expected: str) -> _A:
    if name not in op.attributes:
        raise invalid(op, f"requires attribute '{name}'")
    attribute = op.attributes[name]
    if not isinstance(attribute, class_):
        raise _wrong(op, name, expected)
    return attribute


def boolean(op: ir.Operation, name: str) -> bool:
    return bool(_typed(op, name, ir.BoolAttr, "true or false").value)


def integer(op: ir.Operation, name: str) -> int:
    attribute = _typed(op, name, ir.IntegerAttr, "an integer")
    if isinstance(attribute.type, ir.IntegerType) and not 1 < attribute.type.width <= 64:
        raise _wrong(op, name, "an integer of at most 64 bits")
    return attribute.value


def string(op: ir.Operation, name: str) -> str:
    return _typed(op, name, ir.StringAttr, "a string").value


def symbol(op: ir.Operation, name: str) -> str:
    return _typed(op, name, ir.FlatSymbolRefAttr, "a symbol such as @f").value


def affine_map(op: ir.Operation, name: str) -> ir.AffineMap:
    return _typed(op, name, ir.AffineMapAttr, "an affine map").value


def fastmath(op: ir.Operation, name: str) -> ir.Attribute:
    attribute = op.attributes[name]
    if not str(attribute).startswith("#arith.fastmath<"):
        raise _wrong(op, name, "#arith.fastmath<...>")
    return attribute


def shape(op: ir.Operation, name: str) -> tuple[int, ...]:
    extents = tuple(_typed(op, name, ir.DenseI64ArrayAttr, "an array<i64: ...>"))
    if any(extent < 0 and extent != DYNAMIC for extent in extents):
        raise _wrong(op, name, "free of negative extents")
    return extents


def numbered(enumeration: type[_E]) -> Callable[[ir.Operation, str], _E]:
    """Return a reader of one case, by its number."""

    def read(op: ir.Operation, name: str) -> _E:
        try:
            return enumeration(integer(op, name))
        except ValueError:
            cases = ", ".join(f"{case.value} ({case.name.lower()})" for case in enumeration)
            raise _wrong(op, name, f"one of {cases}") from None

    return read


def activities(enumeration: type[_E]) -> Callable[[ir.Operation, str], tuple[_E, ...]]:
    """Return a reader of an array of activities, each in either spelling."""
    cases = {case.value: case for case in enumeration}

    def read(op: ir.Operation, name: str) -> tuple[_E, ...]:
        found = []
        for entry in _typed(op, name, ir.ArrayAttr, "an array of activities"):
            match = _ACTIVITY.fullmatch(str(entry))
            if not match or match[1] not in cases:
                expected = f"#enzyme<activity X>, with X one of {', '.join(cases)}"
                raise invalid(op, f"attribute '{name}' holds {entry}; expected {expected}")
            found.append(cases[match[1]])
        return tuple(found)

    return read


def activity_array(cases: Iterable[enum.Enum], context: ir.Context) -> ir.Attribute:
    """Return the attribute for these activities, in the classic spelling."""
    entries = ", ".join(f"#enzyme<activity {case.value}>" for case in cases)
    return ir.Attribute.parse(f"[{entries}]", context)
