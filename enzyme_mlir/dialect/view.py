"""The base of the generated op views, and the fields that they declare."""

from __future__ import annotations

import difflib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar, Generic, Literal, TypeVar

from mlir import ir

from enzyme_mlir.dialect.constraints import Constraint
from enzyme_mlir.errors import Error, counted, error_at
from enzyme_mlir.ir import walk

_T = TypeVar("_T")


def invalid(op: ir.Operation, message: str) -> Error:
    """Return a verification error, worded as MLIR's are."""
    return error_at(op, f"'{op.name}' op {message}")


class _Field:
    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name


@dataclass
class _Values(_Field):
    noun: Literal["operand", "result"]
    position: int
    constraint: Constraint | None = None

    def verify(self, op: ir.Operation) -> None:
        end = None if isinstance(self, Variadic) else self.position + 1
        for type_ in (x.type for x in list(_all(op, self.noun))[self.position : end]):
            if self.constraint and not self.constraint.holds(type_):
                raise invalid(op, f"'{self.name}' must be {self.constraint.summary}, not {type_}")


def _all(op: ir.Operation, noun: str) -> ir.OpOperandList | ir.OpResultList:
    return op.operands if noun == "operand" else op.results


class Single(_Values):
    def __get__(self, view: View, owner: type) -> ir.Value:
        return _all(view.op, self.noun)[self.position]


class Variadic(_Values):
    def __get__(self, view: View, owner: type) -> list[ir.Value]:
        return list(_all(view.op, self.noun))[self.position :]


@dataclass
class Attribute(_Field, Generic[_T]):
    read: Callable[[ir.Operation, str], _T]

    def __get__(self, view: View, owner: type) -> _T:
        return self.read(view.op, self.name)


class OptionalAttribute(Attribute[_T]):
    def __init__(self, read: Callable[[ir.Operation, str], _T], default: _T) -> None:
        self.read, self.default = read, default

    def __get__(self, view: View, owner: type) -> _T:
        return self.read(view.op, self.name) if self.name in view.op.attributes else self.default


class View:
    """Names the operands, results and attributes of one op, as in `BatchOp(op).batch_shape`."""

    NAME: ClassVar[str]
    SYNTAX: ClassVar[str]
    HAS_BODY: ClassVar[bool] = False

    def __init__(self, op: ir.Operation) -> None:
        self.op = op

    @classmethod
    @cache
    def _fields(cls, kind: type) -> list[Any]:
        return [field for field in vars(cls).values() if isinstance(field, kind)]

    @classmethod
    def defaults(cls) -> list[tuple[str, str]]:
        """Return the attributes that are not printed when they are spelt so."""
        pairs = [(x.name, x.default) for x in cls._fields(OptionalAttribute)]
        flags = [(name, str(x).lower()) for name, x in pairs if type(x) is bool]
        return flags + [(name, f"{x} : i64") for name, x in pairs if type(x) is int]

    def verify(self) -> None:
        """Raise an error unless each part of the op, taken alone, is as TableGen declares."""
        self._verify_count("operand")
        self._verify_count("result")
        self._verify_regions()
        for field in self._fields(_Values):
            field.verify(self.op)
        self._verify_attributes([field.name for field in self._fields(Attribute)])

    def _verify_count(self, noun: str) -> None:
        count = sum(field.noun == noun for field in self._fields(Single))
        or_more = any(field.noun == noun for field in self._fields(Variadic))
        if (found := len(_all(self.op, noun))) < count or (found > count and not or_more):
            expected = ("at least " if or_more else "") + counted(count, noun)
            raise invalid(self.op, f"takes {expected}, but has {found}")

    def _verify_regions(self) -> None:
        """A body is followed by an empty region, which keeps MLIR from seeing a symbol table."""
        filled = [len(region.blocks) > 0 for region in self.op.regions]
        if self.HAS_BODY and filled not in ([True], [True, False]):
            raise invalid(self.op, "needs one region, with at least one block")
        if not self.HAS_BODY and filled:
            raise invalid(self.op, "takes no region")
        if len(self.op.successors):
            raise invalid(self.op, "takes no successor")

    def _verify_attributes(self, names: list[str]) -> None:
        """Read each attribute. Others may be present, but for near misses of an absent one."""
        absent = [name for name in names if name not in self.op.attributes]
        for other in walk.attributes(self.op) if absent else ():
            if other not in names and (close := difflib.get_close_matches(other, absent, 1, 0.8)):
                raise invalid(self.op, f"has no attribute '{other}'; did you mean '{close[0]}'?")
        for name in names:
            getattr(self, name)
