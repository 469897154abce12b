"""What keeps a compilation apart from other threads, from a fork and from Ctrl-C."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType

_FORK_WAIT_SECONDS = 10
"""A compilation may itself be waiting for the thread that forks, in a user's handler."""

_lock = threading.RLock()


@contextmanager
def compiling() -> Iterator[None]:
    """Compile in this block, or in the function that this decorates.

    Threads take turns, as the GIL would make them anyway. A fork waits for its turn too, so that
    the child inherits no half-made module and no lock of an import.
    """
    with _lock, _postponing_interrupts():
        yield


class _Postponer:
    """Stands in for the handler of SIGINT, and keeps what that raises for `interruption_point`.

    An exception at just any moment can abort the process: it may free an op that still has uses,
    or unbalance MLIR's stack of contexts. In a callback it is dropped, or turned into another.
    """

    def __init__(self, handler: Callable[[int, FrameType | None], object]) -> None:
        self.handler, self.is_patient = handler, True
        self.raised: BaseException | None = None

    def __call__(self, number: int, frame: FrameType | None) -> None:
        try:
            self.handler(number, frame)
        except BaseException as error:
            self.raised = error
            if not self.is_patient:
                raise


class _Local(threading.local):
    postponer: _Postponer | None = None


_local = _Local()


@contextmanager
def _postponing_interrupts() -> Iterator[None]:
    is_outermost = (
        _local.postponer is None and threading.current_thread() is threading.main_thread()
    )
    if not (is_outermost and callable(handler := signal.getsignal(signal.SIGINT))):
        yield
        return
    postponer = _Postponer(handler)
    try:
        signal.signal(signal.SIGINT, postponer)
        _local.postponer = postponer
        yield
    finally:
        _local.postponer = None
        if signal.getsignal(signal.SIGINT) is postponer:
            signal.signal(signal.SIGINT, handler)
        if postponer.raised is not None:
            raise postponer.raised from None


def interruption_point() -> None:
    """Raise what the handler of Ctrl-C has raised during this compilation, if anything."""
    if _local.postponer is not None and _local.postponer.raised is not None:
        raise _local.postponer.raised


@contextmanager
def interruptible() -> Iterator[None]:
    """Let Ctrl-C raise at once, in a user's code that has no interruption points."""
    interruption_point()
    if (postponer := _local.postponer) is None:
        yield
        return
    was_patient, postponer.is_patient = postponer.is_patient, False
    try:
        yield
    finally:
        postponer.is_patient = was_patient


def _before_fork() -> None:
    _lock.acquire(timeout=_FORK_WAIT_SECONDS)


def _in_parent() -> None:
    with suppress(RuntimeError):
        _lock.release()


def _in_child() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
