"""The base of the generated op views."""

from __future__ import annotations

import difflib
from typing import ClassVar

from mlir import ir

from enzyme_mlir.dialect.constraints import Constraint
from enzyme_mlir.errors import Error, error_at
from enzyme_mlir.ir import walk


def invalid(op: ir.Operation, message: str) -> Error:
    """Return a verification error, worded as MLIR's are."""
    return error_at(op, f"'{op.name}' op {message}")


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


class View:
    """Names the operands, results and attributes of one op, as in `BatchOp(op).batch_shape`."""

    NAME: ClassVar[str]
    SYNTAX: ClassVar[str]
    HAS_BODY: ClassVar[bool] = False
    DEFAULTS: ClassVar[tuple[tuple[str, str], ...]] = ()
    """The attributes that are not printed when they are spelt so."""

    def __init__(self, op: ir.Operation) -> None:
        self.op = op

    def verify(self) -> None:
        """Raise an error unless each part of the op, taken alone, is as TableGen declares."""
        raise NotImplementedError

    def expect_operands(self, count: int, or_more: bool = False) -> None:
        self._expect_count("operand", len(self.op.operands), count, or_more)

    def expect_results(self, count: int, or_more: bool = False) -> None:
        self._expect_count("result", len(self.op.results), count, or_more)

    def _expect_count(self, noun: str, found: int, count: int, or_more: bool) -> None:
        if found < count or (found > count and not or_more):
            expected = ("at least " if or_more else "") + counted(count, noun)
            raise invalid(self.op, f"takes {expected}, but has {found}")

    def expect_regions(self) -> None:
        """A body is followed by an empty region, which keeps MLIR from seeing a symbol table."""
        filled = [len(region.blocks) > 0 for region in self.op.regions]
        if self.HAS_BODY and filled not in ([True], [True, False]):
            raise invalid(self.op, "needs one region, with at least one block")
        if not self.HAS_BODY and filled:
            raise invalid(self.op, "takes no region")
        if len(self.op.successors):
            raise invalid(self.op, "takes no successor")

    def expect_attributes(self, *names: str) -> None:
        """Read each attribute. Others may be present, but for near misses of an absent one."""
        absent = [name for name in names if name not in self.op.attributes]
        for other in walk.attributes(self.op):
            if other not in names and (close := difflib.get_close_matches(other, absent, 1, 0.8)):
                raise invalid(self.op, f"has no attribute '{other}'; did you mean '{close[0]}'?")
        for name in names:
            getattr(self, name)

    def expect_type(self, name: str, constraint: Constraint, *values: ir.Value) -> None:
        for value in values:
            if not constraint.holds(value.type):
                raise invalid(self.op, f"'{name}' must be {constraint.summary}, not {value.type}")
