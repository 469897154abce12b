"""Remarks: what a pass did with a user's loop or value, or why it did nothing."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from mlir import ir

from enzyme_mlir.errors import Position, position_of


class Remark(NamedTuple):
    position: Position | None
    message: str


_COLLECTED: ContextVar[list[Remark] | None] = ContextVar("remarks", default=None)


def wanted() -> bool:
    """Whether anybody listens. Work that only words a remark is skipped otherwise."""
    return _COLLECTED.get() is not None


def remark(where: ir.Operation | ir.Value | Position, message: str) -> None:
    if (collected := _COLLECTED.get()) is not None:
        position = where if isinstance(where, Position) else position_of(where.location)
        collected.append(Remark(position, message))


@contextmanager
def collecting(is_wanted: bool = True) -> Iterator[list[Remark]]:
    """Yield the list that receives the remarks made meanwhile."""
    collected = list[Remark]()
    token = _COLLECTED.set(collected if is_wanted else None)
    try:
        yield collected
    finally:
        _COLLECTED.reset(token)
