"""Remarks: what a pass did with a user's loop or value, or why it did nothing."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from mlir import ir

from enzyme_mlir.errors import Position, position_of
from enzyme_mlir.ir import walk


class Remark(NamedTuple):
    position: Position | None
    message: str


SOURCE_LOOPS = "enzyme.source_loops"
"""Lists on a module the locations of the loops that the user wrote."""

_ADJOINT, _SCAFFOLDING = "adjoint", "scaffolding"
_COLLECTED: ContextVar[list[Remark] | None] = ContextVar("remarks", default=None)
_POSITIONS: ContextVar[dict[ir.Attribute, set[Position | None]]] = ContextVar("source_loops")


def wanted() -> bool:
    """Whether anybody listens. Work that only words a remark is skipped otherwise."""
    return _COLLECTED.get() is not None


def remark(where: ir.Operation | ir.Value | Position, message: str) -> None:
    if (collected := _COLLECTED.get()) is not None:
        if isinstance(where, Position):
            collected.append(Remark(where, message))
        elif not is_scaffolding(where.location):
            part = f" (in the {_ADJOINT})" if is_adjoint(where.location) else ""
            collected.append(Remark(position_of(where.location), message + part))


def on_loop(loop: ir.Operation, message: str) -> None:
    """Remark on a loop, unless its module lists the user's loops and this stems from none."""
    if wanted():
        listed = [loop, *walk.ancestors(loop)][-1].attributes.get(SOURCE_LOOPS)
        if isinstance(listed, ir.ArrayAttr):
            if listed not in (known := _POSITIONS.get()):
                known[listed] = {position_of(ir.Location.from_attr(x)) for x in listed}
            if position_of(loop.location) not in known[listed]:
                return
        remark(loop, message)


def adjoint_of(location: ir.Location) -> ir.Location:
    """Return a location by which remarks tell the adjoint of an op from the op."""
    return ir.Location.name(_ADJOINT, location)


def is_adjoint(location: ir.Location) -> bool:
    return _ADJOINT in _names(location)


def scaffolding(op: ir.Operation) -> ir.Location:
    """Return the location of `op` for code that the user did not write, which gets no remarks."""
    return ir.Location.name(_SCAFFOLDING, op.location)


def is_scaffolding(location: ir.Location) -> bool:
    return _SCAFFOLDING in _names(location)


def _names(location: ir.Location) -> Iterator[str]:
    while location.is_a_callsite() or location.is_a_name():
        if location.is_a_name():
            yield location.name_str
        location = location.child_loc if location.is_a_name() else location.callee


@contextmanager
def collecting(is_wanted: bool = True) -> Iterator[list[Remark]]:
    """Yield the list that receives the remarks made meanwhile."""
    collected = list[Remark]()
    token, cached = _COLLECTED.set(collected if is_wanted else None), _POSITIONS.set({})
    try:
        yield collected
    finally:
        _COLLECTED.reset(token)
        _POSITIONS.reset(cached)
