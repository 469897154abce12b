"""What keeps a compilation apart from other threads, from a fork and from Ctrl-C."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Iterator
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
    with _lock, _keeping_interrupts():
        yield


class _Recorder:
    """Stands in for Python's handler of SIGINT, and remembers what that raised."""

    def __init__(self) -> None:
        self.handler = signal.getsignal(signal.SIGINT)
        self.raised: BaseException | None = None

    def __call__(self, number: int, frame: FrameType | None) -> None:
        assert callable(self.handler)
        try:
            self.handler(number, frame)
        except BaseException as error:
            self.raised = error
            raise


@contextmanager
def _keeping_interrupts() -> Iterator[None]:
    """MLIR drops an exception in a callback, or turns it into another. Raise it all the same."""
    recorder = _Recorder()
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or not callable(recorder.handler) or isinstance(recorder.handler, _Recorder):
        yield
        return
    try:
        signal.signal(signal.SIGINT, recorder)
        yield
    finally:
        if signal.getsignal(signal.SIGINT) is recorder:
            signal.signal(signal.SIGINT, recorder.handler)
        if recorder.raised is not None:
            raise recorder.raised from None


def _before_fork() -> None:
    _lock.acquire(timeout=_FORK_WAIT_SECONDS)


def _in_parent() -> None:
    with suppress(RuntimeError):
        _lock.release()


def _in_child() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
