"""The native part of the runtime, whose sources lie beside this file.

It has three parts, each compiled when it is first asked for: what every call needs, the pool of
threads, and the limit of recursion.
"""

from __future__ import annotations

import _thread
import ctypes
import mmap
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from ctypes import CFUNCTYPE, PYFUNCTYPE, c_void_p

from enzyme_mlir.errors import Error
from enzyme_mlir.runtime.engines import compile_native, native_source, once

ENTER = "_mlir_enzyme_enter"
ADOPT = "_mlir_enzyme_adopt"
KEEP = "_mlir_enzyme_keep"
ALLOCATE = "_mlir_memref_to_llvm_aligned_alloc"
FREE = "_mlir_memref_to_llvm_free"
FAIL = "_mlir_enzyme_fail"
SHIELD = "_mlir_enzyme_shield"
UNSHIELD = "_mlir_enzyme_unshield"
SHARE = "_mlir_enzyme_share"
STACK_LIMIT = "_mlir_enzyme_stack_limit"
FUNCTIONS = (ENTER, ADOPT, KEEP, ALLOCATE, FREE, FAIL, SHIELD, UNSHIELD, SHARE, STACK_LIMIT)
"""Those that compiled code may call."""

THREADS_VARIABLE = "ENZYME_MLIR_NUM_THREADS"
MAX_THREADS = 128

_NUDGE_SECONDS = 0.2
_PLATFORM = {
    "MADV_HUGEPAGE": f"{getattr(mmap, 'MADV_HUGEPAGE', mmap.MADV_NORMAL)} : i32",
    "PAGE_MASK": f"{-mmap.PAGESIZE} : i64",
    # Nothing much uses it, and by default it is ignored.
    "SIGNAL": f"{signal.SIGURG:d} : i32",
}


class Core:
    """What every call needs, and the functions of it that Python calls."""

    def __init__(self) -> None:
        constants = {**_PLATFORM, "KEY": _new_thread_key()}
        source = native_source(["memory", "calls", "interrupts"], constants)
        self.symbols = symbols = compile_native(source, {})
        # Only after a `PYFUNCTYPE` does ctypes raise what a signal handler has raised within it.
        caller = PYFUNCTYPE(ctypes.c_int32, c_void_p, c_void_p)
        self.call = caller(symbols["_mlir_enzyme_call_from_python"])
        self.buffer = CFUNCTYPE(c_void_p, ctypes.c_int64)(symbols["_mlir_enzyme_buffer"])
        self.release = CFUNCTYPE(None, c_void_p)(symbols["_mlir_enzyme_release"])
        _here_and_in_children(self._start_nudging)

    def _start_nudging(self) -> None:
        """Start the thread that lets Python's signal handlers run during a long call."""
        watch = PYFUNCTYPE(c_void_p, ctypes.c_uint64)(self.symbols["_mlir_enzyme_watch"])
        # It holds the GIL, so that the signal is not sent after the call has come back to Python.
        nudge = PYFUNCTYPE(None, c_void_p)(self.symbols["_mlir_enzyme_nudge"])

        def run(guard: int) -> None:
            # Those signals are for the main thread, which may be waiting in a system call.
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            while True:
                time.sleep(_NUDGE_SECONDS)
                nudge(guard)

        # `threading` would list it, and a program that joins all threads would never end.
        with suppress(RuntimeError):  # Calls work without it, as at the interpreter's exit.
            _thread.start_new_thread(run, (watch(threading.main_thread().ident),))


core = once(Core)


def _new_thread_key() -> str:
    key = ctypes.c_uint64()
    ctypes.CDLL(None).pthread_key_create(ctypes.byref(key), None)
    return f"{key.value} : i64"


def _here_and_in_children(start: Callable[[], object]) -> None:
    """A forked child has none of its parent's threads."""
    start()
    os.register_at_fork(after_in_child=start)


def thread_count() -> int:
    """Return how many threads a loop may use, its caller's included."""
    given = os.environ.get(THREADS_VARIABLE, "").strip()
    if not given:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        return min(cores or 1, MAX_THREADS)
    if given not in map(str, range(1, MAX_THREADS + 1)):
        raise Error(f"{THREADS_VARIABLE} is '{given}', and must be from 1 to {MAX_THREADS}")
    return int(given)


@once
def _share() -> int:
    source = native_source(["pool"], {"THREADS": f"{thread_count()} : i64"})
    symbols = compile_native(source, core().symbols)
    _here_and_in_children(CFUNCTYPE(None)(symbols["_mlir_enzyme_start_pool"]))
    return symbols[SHARE]


@once
def _stack_limit() -> int:
    source = native_source(["stack", f"stack_{sys.platform}"], {"KEY": _new_thread_key()})
    return compile_native(source, core().symbols)[STACK_LIMIT]


def address_of(function: str) -> int:
    """Return that of one of `FUNCTIONS`, having compiled its part."""
    if function == SHARE:
        return _share()
    return _stack_limit() if function == STACK_LIMIT else core().symbols[function]
