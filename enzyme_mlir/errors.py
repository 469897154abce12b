"""The error that every layer raises for input it cannot accept."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from mlir import ir

OVER_BUDGET = "the tape would exceed the memory budget, and this code has no checkpoints"
"""What a check says that fails before its call has changed anything."""


class Position(NamedTuple):
    """A place in a source file. Lines and columns count from 1."""

    file: str
    line: int
    column: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column}"


def position_of(location: ir.Location) -> Position | None:
    """Return the first file position within `location`, if it has one."""
    return next(positions_in(location), None)


def positions_in(location: ir.Location) -> Iterator[Position]:
    """Yield the file positions within `location`, a callee's before its caller's."""
    files = (x for x in _parts(location) if x.is_a_file())
    return (Position(x.filename, x.start_line, x.start_col) for x in files)


def _parts(location: ir.Location) -> Iterator[ir.Location]:
    pending = [location]
    while pending:
        yield (location := pending.pop())
        if location.is_a_name():
            pending.append(location.child_loc)
        elif location.is_a_callsite():
            pending += [location.caller, location.callee]
        elif location.is_a_fused():
            pending += reversed(location.locations)


class Error(Exception):
    """A program was refused. `position` says where, when the source is known."""

    def __init__(self, message: str, position: Position | None = None) -> None:
        super().__init__(message, position)
        self.message = message
        self.position = position

    def __str__(self) -> str:
        prefix = f"{self.position}: " if self.position else ""
        return f"{prefix}error: {self.message}"


class OpError(Error):
    """An op was refused. A front end finds in these parts of its location what the user wrote."""

    names: Sequence[str] = ()
    positions: Sequence[Position] = ()


class UnknownFunction(Error, KeyError):
    """A program has no public function of some name."""


def error_at(op: ir.Operation, message: str) -> Error:
    """Return an error located at `op`."""
    error = OpError(message, position_of(op.location))
    error.names = [x.name_str for x in _parts(op.location) if x.is_a_name()]
    error.positions = list(positions_in(op.location))
    return error


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def expect(name: str, value: object, kinds: type | tuple[type, ...], wanted: str) -> None:
    """Refuse an argument of the Python API that has the wrong type."""
    if not isinstance(value, kinds):
        raise Error(f"{name} must be {wanted}, not {type(value).__name__}")
