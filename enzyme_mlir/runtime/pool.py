"""The threads that share the pieces of a parallel loop.

One loop runs at a time. Its caller takes pieces from the front and the workers take them from the
back, so a thread tends to meet the same data again, and the caller never waits for a worker that
has not begun. A loop that finds the pool busy, with another call or with a loop around it, runs its
pieces in order by itself.
"""

from __future__ import annotations

import ctypes
import os

from enzyme_mlir.errors import Error
from enzyme_mlir.runtime import interrupts, support
from enzyme_mlir.runtime.engines import compile_native, once

SHARE = "_mlir_enzyme_share"
"""`share(task, context, first, end, step)` calls `task(start, stop, context)` for each piece."""

THREADS_VARIABLE = "ENZYME_MLIR_NUM_THREADS"
MAX_THREADS = 128

_YIELDS = 500
"""How often an idle worker looks for work before it sleeps."""
_SPINS = 1 << 19
"""How often a caller looks for the last piece before it yields, which on a busy host is slow."""
_STACK_BYTES = 8 << 20

# The words of the pool. `open` holds the first open piece, and above bit 32 the end of the open
# pieces. `failure` holds the failed check, and above bit 32 its piece, or 0 after an interrupt.
# `mutex` and `wake` have room for the types of any C library.
_FIELDS = {
    **{"threads": 0, "started": 1, "busy": 2, "sleepers": 3},
    **{"task": 8, "context": 9, "first": 10, "end": 11, "step": 12},
    **{"open": 16, "unfinished": 17, "failure": 18, "mutex": 24, "wake": 40, "arenas": 56},
}
_WORDS = _FIELDS["arenas"] + MAX_THREADS * support.ARENA_WORDS

_PRELUDE = f"""
  %zero = arith.constant 0 : i64
  %one = arith.constant 1 : i64
  %c32 = arith.constant 32 : i64
  %low_bits = arith.constant 0xFFFFFFFF : i64
  %interrupted = arith.constant {interrupts.INTERRUPTED} : i64
  %pool_at = llvm.mlir.addressof @pool : !p
  %pool = llvm.load %pool_at : !p -> !p""" + "".join(
    f"\n  %{name}_at = llvm.getelementptr %pool[{word}] : (!p) -> !p, i64"
    for name, word in _FIELDS.items()
)
_ATOMIC = "atomic seq_cst {alignment = 8 : i64}"

_SOURCE = f"""
!p = !llvm.ptr
llvm.mlir.global internal @pool(0 : i64) : i64
llvm.func @pthread_attr_init(!p) -> i32
llvm.func @pthread_attr_setstacksize(!p, i64) -> i32
llvm.func @pthread_attr_destroy(!p) -> i32
llvm.func @pthread_create(!p, !p, !p, !p) -> i32
llvm.func @pthread_mutex_init(!p, !p) -> i32
llvm.func @pthread_mutex_lock(!p) -> i32
llvm.func @pthread_mutex_unlock(!p) -> i32
llvm.func @pthread_cond_init(!p, !p) -> i32
llvm.func @pthread_cond_wait(!p, !p) -> i32
llvm.func @pthread_cond_broadcast(!p) -> i32
llvm.func @sched_yield() -> i32
llvm.func @{support.RUN}(!p, !p, !p) -> i64
llvm.func @{support.FAIL}(i64)
llvm.func @{interrupts.SHIELD}(i64)
llvm.func @{interrupts.UNSHIELD}(i64)
llvm.func @{interrupts.NUDGE}(!p)
llvm.func @{interrupts.SHOULD_LEAVE}() -> i1

llvm.func internal @attach(%memory: !p) {{
  %null = llvm.mlir.zero : !p
  %at = llvm.mlir.addressof @pool : !p
  llvm.store %memory, %at : !p, !p{_PRELUDE}
  %0 = llvm.call @pthread_mutex_init(%mutex_at, %null) : (!p, !p) -> i32
  %1 = llvm.call @pthread_cond_init(%wake_at, %null) : (!p, !p) -> i32
  llvm.return
}}

llvm.func internal @is_open(%word: i64) -> i1 {{
  %c32 = arith.constant 32 : i64
  %high = llvm.lshr %word, %c32 : i64
  %front = llvm.trunc %word : i64 to i32
  %back = llvm.trunc %high : i64 to i32
  %is = llvm.icmp "ult" %front, %back : i32
  llvm.return %is : i1
}}

// An entry, whose frame holds the number of a piece.
llvm.func internal @run_piece(%packed: !p) {{{_PRELUDE}
  %frame_at = llvm.load %packed : !p -> !p
  %frame = llvm.load %frame_at : !p -> !p
  %piece = llvm.load %frame : !p -> i64
  %task = llvm.load %task_at : !p -> !p
  %context = llvm.load %context_at : !p -> !p
  %first = llvm.load %first_at : !p -> i64
  %end = llvm.load %end_at : !p -> i64
  %step = llvm.load %step_at : !p -> i64
  %skipped = llvm.mul %piece, %step : i64
  %start = llvm.add %first, %skipped : i64
  %next = llvm.add %start, %step : i64
  %stop = arith.minsi %next, %end : i64
  llvm.call %task(%start, %stop, %context) : !p, (i64, i64, !p) -> ()
  llvm.return
}}

// Runs pieces until none is open. Those after a failed one are skipped: the first failure counts.
llvm.func internal @take_pieces(%arena: !p, %from_front: i1) {{{_PRELUDE}
  %back_step = arith.constant -0x100000000 : i64
  %change = llvm.select %from_front, %one, %back_step : i1, i64
  %frame = llvm.alloca %one x i64 : (i64) -> !p
  %entry = llvm.mlir.addressof @run_piece : !p
  llvm.br ^look
^look:
  %word = llvm.load %open_at {_ATOMIC} : !p -> i64
  %is_open = llvm.call @is_open(%word) : (i64) -> i1
  llvm.cond_br %is_open, ^claim, ^done
^claim:
  %rest = llvm.add %word, %change : i64
  %swap = llvm.cmpxchg %open_at, %word, %rest seq_cst seq_cst : !p, i64
  %won = llvm.extractvalue %swap[1] : !llvm.struct<(i64, i1)>
  llvm.cond_br %won, ^weigh, ^look
^weigh:
  %front = llvm.and %word, %low_bits : i64
  %back = llvm.lshr %rest, %c32 : i64
  %piece = llvm.select %from_front, %front, %back : i1, i64
  %rank = llvm.shl %piece, %c32 : i64
  %failure = llvm.load %failure_at {_ATOMIC} : !p -> i64
  %is_late = llvm.icmp "uge" %rank, %failure : i64
  llvm.cond_br %is_late, ^finish, ^run
^run:
  llvm.store %piece, %frame : i64, !p
  %check = llvm.call @{support.RUN}(%arena, %entry, %frame) : (!p, !p, !p) -> i64
  %failed = llvm.icmp "ne" %check, %zero : i64
  llvm.cond_br %failed, ^report, ^finish
^report:
  %ranked = llvm.or %rank, %check : i64
  %is_interrupt = llvm.icmp "eq" %check, %interrupted : i64
  %reported = llvm.select %is_interrupt, %zero, %ranked : i1, i64
  %0 = llvm.atomicrmw umin %failure_at, %reported seq_cst : !p, i64
  llvm.br ^finish
^finish:
  %1 = llvm.atomicrmw sub %unfinished_at, %one seq_cst : !p, i64
  llvm.br ^look
^done:
  llvm.return
}}

llvm.func internal @work(%arena: !p) -> !p {{{_PRELUDE}
  %false = arith.constant false
  %patience = arith.constant {_YIELDS} : i64
  llvm.br ^look(%patience : i64)
^look(%left: i64):
  %word = llvm.load %open_at {_ATOMIC} : !p -> i64
  %is_open = llvm.call @is_open(%word) : (i64) -> i1
  llvm.cond_br %is_open, ^take, ^idle
^take:
  llvm.call @take_pieces(%arena, %false) : (!p, i1) -> ()
  llvm.br ^look(%patience : i64)
^idle:
  %0 = llvm.call @sched_yield() : () -> i32
  %less = llvm.sub %left, %one : i64
  %is_tired = llvm.icmp "eq" %less, %zero : i64
  llvm.cond_br %is_tired, ^lie_down, ^look(%less : i64)
^lie_down:
  %1 = llvm.call @pthread_mutex_lock(%mutex_at) : (!p) -> i32
  %2 = llvm.atomicrmw add %sleepers_at, %one seq_cst : !p, i64
  %last_word = llvm.load %open_at {_ATOMIC} : !p -> i64
  %has_opened = llvm.call @is_open(%last_word) : (i64) -> i1
  llvm.cond_br %has_opened, ^get_up, ^sleep
^sleep:
  %3 = llvm.call @pthread_cond_wait(%wake_at, %mutex_at) : (!p, !p) -> i32
  llvm.br ^get_up
^get_up:
  %4 = llvm.atomicrmw sub %sleepers_at, %one seq_cst : !p, i64
  %5 = llvm.call @pthread_mutex_unlock(%mutex_at) : (!p) -> i32
  llvm.br ^look(%patience : i64)
}}

// Starts the workers that `pieces` can use. One that the system refuses is done without.
llvm.func internal @hire(%pieces: i64) {{{_PRELUDE}
  %arena_words = arith.constant {support.ARENA_WORDS} : i64
  %stack_bytes = arith.constant {_STACK_BYTES} : i64
  %thread = llvm.alloca %one x i64 : (i64) -> !p
  %options = llvm.alloca %c32 x i64 : (i64) -> !p
  %work = llvm.mlir.addressof @work : !p
  %threads = llvm.load %threads_at : !p -> i64
  %wanted = arith.minui %threads, %pieces : i64
  llvm.br ^count
^count:
  %started = llvm.load %started_at : !p -> i64
  %number = llvm.add %started, %one : i64
  %more = llvm.icmp "ult" %number, %wanted : i64
  llvm.cond_br %more, ^start, ^done
^start:
  llvm.store %number, %started_at : i64, !p
  %offset = llvm.mul %number, %arena_words : i64
  %arena = llvm.getelementptr %arenas_at[%offset] : (!p, i64) -> !p, i64
  %0 = llvm.call @pthread_attr_init(%options) : (!p) -> i32
  %1 = llvm.call @pthread_attr_setstacksize(%options, %stack_bytes) : (!p, i64) -> i32
  %2 = llvm.call @pthread_create(%thread, %options, %work, %arena) : (!p, !p, !p, !p) -> i32
  %3 = llvm.call @pthread_attr_destroy(%options) : (!p) -> i32
  llvm.br ^count
^done:
  llvm.return
}}

// Passes an interrupt of the loop's caller on to the workers.
llvm.func internal @relay_interrupt() {{{_PRELUDE}
  %arena_words = arith.constant {support.ARENA_WORDS} : i64
  %started = llvm.load %started_at : !p -> i64
  %failure = llvm.load %failure_at {_ATOMIC} : !p -> i64
  %is_stopping = llvm.icmp "eq" %failure, %zero : i64
  llvm.cond_br %is_stopping, ^count(%started : i64), ^ask
^ask:
  %leaves = llvm.call @{interrupts.SHOULD_LEAVE}() : () -> i1
  llvm.cond_br %leaves, ^stop, ^done
^stop:
  llvm.store %zero, %failure_at {_ATOMIC} : i64, !p
  llvm.br ^count(%started : i64)
^count(%number: i64):
  %more = llvm.icmp "ne" %number, %zero : i64
  llvm.cond_br %more, ^nudge, ^done
^nudge:
  %offset = llvm.mul %number, %arena_words : i64
  %arena = llvm.getelementptr %arenas_at[%offset] : (!p, i64) -> !p, i64
  %guard = llvm.getelementptr %arena[{support.SPARE_GUARD}] : (!p) -> !p, i64
  llvm.call @{interrupts.NUDGE}(%guard) : (!p) -> ()
  %less = llvm.sub %number, %one : i64
  llvm.br ^count(%less : i64)
^done:
  llvm.return
}}

llvm.func internal @share(%task: !p, %context: !p, %first: i64, %end: i64, %step: i64) {{{_PRELUDE}
  %true = arith.constant true
  %none = arith.constant -1 : i64
  llvm.call @{interrupts.SHIELD}(%one) : (i64) -> ()
  %swap = llvm.cmpxchg %busy_at, %zero, %one acquire monotonic : !p, i64
  %is_ours = llvm.extractvalue %swap[1] : !llvm.struct<(i64, i1)>
  llvm.cond_br %is_ours, ^post, ^alone
^alone:
  llvm.call @{interrupts.UNSHIELD}(%one) : (i64) -> ()
  llvm.call %task(%first, %end, %context) : !p, (i64, i64, !p) -> ()
  llvm.return
^post:
  %span = llvm.sub %end, %first : i64
  %last = llvm.sub %span, %one : i64
  %earlier = llvm.udiv %last, %step : i64
  %pieces = llvm.add %earlier, %one : i64
  llvm.store %task, %task_at : !p, !p
  llvm.store %context, %context_at : !p, !p
  llvm.store %first, %first_at : i64, !p
  llvm.store %end, %end_at : i64, !p
  llvm.store %step, %step_at : i64, !p
  llvm.store %none, %failure_at : i64, !p
  llvm.store %pieces, %unfinished_at : i64, !p
  %word = llvm.shl %pieces, %c32 : i64
  llvm.store %word, %open_at {_ATOMIC} : i64, !p
  llvm.call @hire(%pieces) : (i64) -> ()
  %sleepers = llvm.load %sleepers_at {_ATOMIC} : !p -> i64
  %any_sleeps = llvm.icmp "ne" %sleepers, %zero : i64
  llvm.cond_br %any_sleeps, ^wake, ^take
^wake:
  %0 = llvm.call @pthread_mutex_lock(%mutex_at) : (!p) -> i32
  %1 = llvm.call @pthread_mutex_unlock(%mutex_at) : (!p) -> i32
  %2 = llvm.call @pthread_cond_broadcast(%wake_at) : (!p) -> i32
  llvm.br ^take
^take:
  llvm.call @take_pieces(%arenas_at, %true) : (!p, i1) -> ()
  %patience = arith.constant {_SPINS} : i64
  llvm.br ^wait(%zero : i64)
^wait(%spins: i64):
  %unfinished = llvm.load %unfinished_at {_ATOMIC} : !p -> i64
  %is_finished = llvm.icmp "eq" %unfinished, %zero : i64
  llvm.cond_br %is_finished, ^leave, ^spin
^spin:
  %more_spins = llvm.add %spins, %one : i64
  %is_tired = llvm.icmp "uge" %spins, %patience : i64
  llvm.cond_br %is_tired, ^yield, ^wait(%more_spins : i64)
^yield:
  llvm.call @relay_interrupt() : () -> ()
  %3 = llvm.call @sched_yield() : () -> i32
  llvm.br ^wait(%spins : i64)
^leave:
  %failure = llvm.load %failure_at : !p -> i64
  llvm.store %zero, %busy_at {_ATOMIC} : i64, !p
  %failed = llvm.icmp "ne" %failure, %none : i64
  llvm.cond_br %failed, ^fail, ^done
^fail:
  %check = llvm.and %failure, %low_bits : i64
  %is_interrupt = llvm.icmp "eq" %failure, %zero : i64
  %cause = llvm.select %is_interrupt, %interrupted, %check : i1, i64
  llvm.call @{support.FAIL}(%cause) : (i64) -> ()
  llvm.unreachable
^done:
  llvm.call @{interrupts.UNSHIELD}(%one) : (i64) -> ()
  llvm.return
}}
"""


def thread_count() -> int:
    """Return how many threads a loop may use, its caller's included."""
    given = os.environ.get(THREADS_VARIABLE, "").strip()
    if not given:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        return min(cores or 1, MAX_THREADS)
    if given not in map(str, range(1, MAX_THREADS + 1)):
        raise Error(f"{THREADS_VARIABLE} is '{given}', and must be from 1 to {MAX_THREADS}")
    return int(given)


class Pool:
    """The compiled pool. Its memory is never freed, since its threads never end."""

    def __init__(self) -> None:
        self._threads = thread_count()
        address = compile_native(_SOURCE, ["attach", "share"], support.support().symbols)
        self._attach = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address["attach"])
        self.share = address["share"]
        self._start_afresh()
        # A child has none of the threads, and may have been made in the middle of a loop.
        os.register_at_fork(after_in_child=self._start_afresh)

    def _start_afresh(self) -> None:
        calloc = ctypes.CDLL(None).calloc
        calloc.restype, calloc.argtypes = ctypes.c_void_p, [ctypes.c_size_t] * 2
        memory = calloc(_WORDS, 8)
        ctypes.c_uint64.from_address(memory + 8 * _FIELDS["threads"]).value = self._threads
        self._attach(memory)


pool = once(Pool)
