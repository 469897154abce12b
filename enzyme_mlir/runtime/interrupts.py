"""Letting Python's signal handlers run during a long call, and end it by raising.

Compiled code does not poll. A few times a second a thread *nudges* the main one: if that is in a
call, it gets a signal, whose handler has Python run the handlers that are pending. If one raises,
the call leaves as it does when a check fails. That is safe anywhere in a program's own code, which
takes no locks. The runtime and foreign functions run behind a *shield*, and a nudge waits for that
to be lowered.
"""

from __future__ import annotations

import _thread
import ctypes
import os
import signal
import threading
import time
from collections.abc import Mapping
from contextlib import suppress

SHIELD = "_mlir_enzyme_shield"
"""`shield(count)` raises so many shields around the running call."""
UNSHIELD = "_mlir_enzyme_unshield"
NUDGE = "_mlir_enzyme_nudge"
"""`nudge(guard)` asks the main thread to run Python's handlers, and any other to leave its call."""
SHOULD_LEAVE = "_mlir_enzyme_should_leave"
"""`should_leave()` answers a nudge from behind a shield."""

INTERRUPTED = -1
"""Stands for a failed check when a handler has raised."""

_PERIOD_SECONDS = 0.2
_SIGNAL = signal.SIGURG
"""Nothing much uses it, and by default it is ignored."""

# A thread's guard, in words. `exposure` is 1 in a program's own code, and 1 less for each shield.
_EXPOSURE, _DUE, _THREAD, GUARD_WORDS = range(4)
_RELAXED = "atomic monotonic {alignment = 8 : i64}"
_IN_ORDER = 'llvm.fence syncscope("singlethread") seq_cst'

SOURCE = f"""
llvm.mlir.global internal @main_guard(dense<0> : tensor<{GUARD_WORDS}xi64>)
    : !llvm.array<{GUARD_WORDS} x i64>
llvm.func @pthread_self() -> i64
llvm.func @pthread_kill(i64, i32) -> i32
llvm.func @pthread_sigmask(i32, !p, !p) -> i32
llvm.func @sigemptyset(!p) -> i32
llvm.func @sigaddset(!p, i32) -> i32
llvm.func @signal(i32, !p) -> !p
llvm.func @PyGILState_Ensure() -> i32
llvm.func @PyGILState_Release(i32)
llvm.func @PyErr_CheckSignals() -> i32

llvm.func internal @exposure(%guard: !p) -> i64 {{
  %at = llvm.getelementptr %guard[{_EXPOSURE}] : (!p) -> !p, i64
  %exposure = llvm.load %at {_RELAXED} : !p -> i64
  llvm.return %exposure : i64
}}

llvm.func internal @set_exposure(%guard: !p, %exposure: i64) {{
  %at = llvm.getelementptr %guard[{_EXPOSURE}] : (!p) -> !p, i64
  {_IN_ORDER}
  llvm.store %exposure, %at {_RELAXED} : i64, !p
  {_IN_ORDER}
  llvm.return
}}

llvm.func internal @is_exposed(%guard: !p) -> i1 {{
  %one = arith.constant 1 : i64
  %exposure = llvm.call @exposure(%guard) : (!p) -> i64
  %is = llvm.icmp "eq" %exposure, %one : i64
  llvm.return %is : i1
}}

llvm.func internal @is_due(%guard: !p) -> i1 {{
  %at = llvm.getelementptr %guard[{_DUE}] : (!p) -> !p, i64
  %due = llvm.load %at {_RELAXED} : !p -> i64
  %is = llvm.trunc %due : i64 to i1
  llvm.return %is : i1
}}

llvm.func internal @set_due(%guard: !p, %is: i1) {{
  %at = llvm.getelementptr %guard[{_DUE}] : (!p) -> !p, i64
  %due = llvm.zext %is : i1 to i64
  llvm.store %due, %at {_RELAXED} : i64, !p
  llvm.return
}}

// Returns the guard for a thread's outermost call: the main thread's, or else `spare`.
llvm.func internal @post_guard(%spare: !p) -> !p {{
  %false = arith.constant false
  %main = llvm.mlir.addressof @main_guard : !p
  %main_at = llvm.getelementptr %main[{_THREAD}] : (!p) -> !p, i64
  %main_thread = llvm.load %main_at : !p -> i64
  %thread = llvm.call @pthread_self() : () -> i64
  %is_main = llvm.icmp "eq" %thread, %main_thread : i64
  %guard = llvm.select %is_main, %main, %spare : i1, !p
  %thread_at = llvm.getelementptr %guard[{_THREAD}] : (!p) -> !p, i64
  llvm.store %thread, %thread_at : i64, !p
  llvm.call @set_due(%guard, %false) : (!p, i1) -> ()
  llvm.return %guard : !p
}}

llvm.func internal @raise_shields(%guard: !p, %count: i64) {{
  %old = llvm.call @exposure(%guard) : (!p) -> i64
  %new = llvm.sub %old, %count : i64
  llvm.call @set_exposure(%guard, %new) : (!p, i64) -> ()
  llvm.return
}}

llvm.func internal @lower_shields(%guard: !p, %count: i64) {{
  %old = llvm.call @exposure(%guard) : (!p) -> i64
  %new = llvm.add %old, %count : i64
  llvm.call @set_exposure(%guard, %new) : (!p, i64) -> ()
  %is_due = llvm.call @is_due(%guard) : (!p) -> i1
  llvm.cond_br %is_due, ^attend, ^done
^attend:
  llvm.call @attend(%guard) : (!p) -> ()
  llvm.br ^done
^done:
  llvm.return
}}

llvm.func internal @shield(%count: i64) {{
  %guard = llvm.call @current_guard() : () -> !p
  llvm.call @raise_shields(%guard, %count) : (!p, i64) -> ()
  llvm.return
}}

llvm.func internal @unshield(%count: i64) {{
  %guard = llvm.call @current_guard() : () -> !p
  llvm.call @lower_shields(%guard, %count) : (!p, i64) -> ()
  llvm.return
}}

// What a handler raises stays with the thread, and ctypes raises it when the call has left.
llvm.func internal @should_leave() -> i1 {{
  %false = arith.constant false
  %fine = arith.constant 0 : i32
  %main = llvm.mlir.addressof @main_guard : !p
  %guard = llvm.call @current_guard() : () -> !p
  %is_due = llvm.call @is_due(%guard) : (!p) -> i1
  %is_main = llvm.icmp "eq" %guard, %main : !p
  %is_pythons_turn = llvm.and %is_due, %is_main : i1
  llvm.cond_br %is_pythons_turn, ^ask, ^done(%is_due : i1)
^ask:
  %gil = llvm.call @PyGILState_Ensure() : () -> i32
  %status = llvm.call @PyErr_CheckSignals() : () -> i32
  llvm.call @set_due(%guard, %false) : (!p, i1) -> ()
  llvm.call @PyGILState_Release(%gil) : (i32) -> ()
  %has_raised = llvm.icmp "ne" %status, %fine : i32
  llvm.br ^done(%has_raised : i1)
^done(%answer: i1):
  llvm.return %answer : i1
}}

// The signal is blocked while its handler runs, and a jump out of that would leave it so.
llvm.func internal @unblock_signal() {{
  %words = arith.constant 16 : i64
  %number = arith.constant {_SIGNAL} : i32
  %unblock = arith.constant {signal.SIG_UNBLOCK} : i32
  %null = llvm.mlir.zero : !p
  %set = llvm.alloca %words x i64 : (i64) -> !p
  %0 = llvm.call @sigemptyset(%set) : (!p) -> i32
  %1 = llvm.call @sigaddset(%set, %number) : (!p, i32) -> i32
  %2 = llvm.call @pthread_sigmask(%unblock, %set, %null) : (i32, !p, !p) -> i32
  llvm.return
}}

// Answers a nudge, unless a shield is up.
llvm.func internal @attend(%guard: !p) attributes {{no_inline}} {{
  %zero = arith.constant 0 : i64
  %one = arith.constant 1 : i64
  %interrupted = arith.constant {INTERRUPTED} : i64
  %is_exposed = llvm.call @is_exposed(%guard) : (!p) -> i1
  llvm.cond_br %is_exposed, ^ask, ^done
^ask:
  llvm.call @set_exposure(%guard, %zero) : (!p, i64) -> ()
  llvm.call @unblock_signal() : () -> ()
  %leaves = llvm.call @should_leave() : () -> i1
  llvm.cond_br %leaves, ^leave, ^go_on
^leave:
  llvm.call @fail(%interrupted) : (i64) -> ()
  llvm.unreachable
^go_on:
  llvm.call @set_exposure(%guard, %one) : (!p, i64) -> ()
  llvm.br ^done
^done:
  llvm.return
}}

llvm.func internal @on_signal(%number: i32) {{
  %arena = llvm.call @current() : () -> !p
  %is_idle = llvm.call @is_null(%arena) : (!p) -> i1
  llvm.cond_br %is_idle, ^done, ^attend
^attend:
  %guard = llvm.call @current_guard() : () -> !p
  llvm.call @attend(%guard) : (!p) -> ()
  llvm.br ^done
^done:
  llvm.return
}}

llvm.func internal @nudge(%guard: !p) {{
  %true = arith.constant true
  %number = arith.constant {_SIGNAL} : i32
  llvm.call @set_due(%guard, %true) : (!p, i1) -> ()
  %is_exposed = llvm.call @is_exposed(%guard) : (!p) -> i1
  llvm.fence seq_cst
  llvm.cond_br %is_exposed, ^send, ^done
^send:
  %thread_at = llvm.getelementptr %guard[{_THREAD}] : (!p) -> !p, i64
  %thread = llvm.load %thread_at : !p -> i64
  %0 = llvm.call @pthread_kill(%thread, %number) : (i64, i32) -> i32
  llvm.br ^done
^done:
  llvm.return
}}

llvm.func internal @watch(%main_thread: i64) -> !p {{
  %zero = arith.constant 0 : i64
  %number = arith.constant {_SIGNAL} : i32
  %handler = llvm.mlir.addressof @on_signal : !p
  %guard = llvm.mlir.addressof @main_guard : !p
  %thread_at = llvm.getelementptr %guard[{_THREAD}] : (!p) -> !p, i64
  llvm.store %main_thread, %thread_at : i64, !p
  llvm.call @set_exposure(%guard, %zero) : (!p, i64) -> ()
  %0 = llvm.call @signal(%number, %handler) : (i32, !p) -> !p
  llvm.return %guard : !p
}}
"""
"""Goes with the source of `support`, which has `current`, `current_guard`, `fail` and `is_null`."""

EXPORTS = {SHIELD: "shield", UNSHIELD: "unshield", NUDGE: "nudge", SHOULD_LEAVE: "should_leave"}


def start_nudging(address: Mapping[str, int]) -> None:
    """Start the thread that nudges the main one, here and in every forked child."""
    watch = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_uint64)(address["watch"])
    # It holds the GIL, so that the signal is not sent after the call has come back to Python.
    nudge = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(address["nudge"])

    def run(guard: int) -> None:
        # Those signals are for the main thread, which may be waiting in a system call.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        while True:
            time.sleep(_PERIOD_SECONDS)
            nudge(guard)

    def start() -> None:
        # `threading` would list it, and a program that joins all threads would never end.
        with suppress(RuntimeError):  # Calls work without it, as at the interpreter's exit.
            _thread.start_new_thread(run, (watch(threading.main_thread().ident),))

    start()
    os.register_at_fork(after_in_child=start)
