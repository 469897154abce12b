"""Running a command in a child process, so that a crash in native code can be reported."""

from __future__ import annotations

import ctypes
import mmap
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from enzyme_mlir.errors import Error

_PR_SET_PDEATHSIG = 1
_NOTE_BYTES = 512
_note = mmap.mmap(-1, _NOTE_BYTES)
"""What the child is doing, in memory that its parent can read."""


@contextmanager
def doing(activity: str) -> Iterator[None]:
    """Name what is to blame if the process crashes in this block."""
    outer, _note[:] = _note[:], activity.encode(errors="replace")[:_NOTE_BYTES].ljust(_NOTE_BYTES)
    try:
        yield
    finally:
        _note[:] = outer


def continue_in_child() -> None:
    """Return in a child process. The parent exits as the child does, or raises if that crashes."""
    child = os.fork()
    if not child:
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        return
    try:
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    except KeyboardInterrupt:
        os.kill(child, signal.SIGKILL)  # MLIR and LLVM would not notice the interrupt.
        raise
    if status >= 0:
        os._exit(status)
    activity = _note[:].decode(errors="replace").strip("\0 ") or "native code"
    raise Error(f"crashed ({signal.strsignal(-status)}) in {activity}")
