"""MLIR's diagnostics as plain data, and as our `Error`."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from mlir import ir

from enzyme_mlir.compiling import interruption_point
from enzyme_mlir.errors import Error, Position, position_of
from enzyme_mlir.ir.remarks import Remark

Locate = Callable[[ir.Location], Position | None]


class Diagnostic(NamedTuple):
    severity: str
    """One of error, warning, remark and note."""
    message: str
    position: Position | None

    def __str__(self) -> str:
        return f"{f'{self.position}: ' if self.position else ''}{self.severity}: {self.message}"


class DiagnosedError(Error):
    """An error that MLIR raised, with the notes and further errors that came after it."""

    further: Sequence[Diagnostic] = ()


def flatten(
    diagnostic: ir.Diagnostic | ir.DiagnosticInfo, locate: Locate = position_of
) -> list[Diagnostic]:
    """Return a diagnostic and its notes, but for the note that only prints the op again."""
    return [
        Diagnostic(part.severity.name.lower(), part.message, locate(part.location))
        for part in (diagnostic, *diagnostic.notes)
        if not part.message.startswith("see current operation: ")
    ]


def to_error(error: ir.MLIRError, locate: Locate = position_of) -> Error:
    """Return the `Error` that says what `error` says."""
    found = [part for each in error.error_diagnostics for part in flatten(each, locate)]
    if not found:
        return Error(error.message)
    converted = DiagnosedError(found[0].message, found[0].position)
    converted.further = found[1:]
    for diagnostic in converted.further:
        converted.add_note(str(diagnostic))
    return converted


def diagnostics_of(error: Error) -> list[Diagnostic]:
    further = error.further if isinstance(error, DiagnosedError) else ()
    return [Diagnostic("error", error.message, error.position), *further]


def remarks_text(remarks: Sequence[Remark]) -> str:
    return "".join(f"{line}\n" for line in remarks_by_line(remarks))


def remarks_by_line(remarks: Sequence[Remark], pattern: str = "") -> list[Diagnostic]:
    """Return each remark whose message matches once, in the order of the source."""
    kept = [x for x in dict.fromkeys(remarks) if re.search(pattern, x.message)]
    kept.sort(key=lambda x: x.position or ())
    return [Diagnostic("remark", x.message, x.position) for x in kept]


@contextmanager
def mlir_errors(locate: Locate = position_of) -> Iterator[None]:
    """Raise `Error` in place of `ir.MLIRError`. Where that is safe, an interrupt is too."""
    interruption_point()
    try:
        yield
    except ir.MLIRError as error:
        raise to_error(error, locate) from None
