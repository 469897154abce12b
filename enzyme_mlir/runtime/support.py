"""The native part of the runtime: memory for compiled code, and a way out of it when a check fails.

A call runs in an arena, which lists the blocks that the call has allocated and not freed. When the
call ends, by returning or by a jump from `fail`, the arena frees them. Freed blocks wait in bins
by size, so that a tape that is allocated on every call faults its pages in only once.
"""

from __future__ import annotations

import ctypes
import mmap

from enzyme_mlir.runtime import interrupts
from enzyme_mlir.runtime.engines import compile_native, once

CACHE_BYTES = 256 << 20
"""The most freed memory that one arena keeps."""

FAIL = "_mlir_enzyme_fail"
RUN = "_mlir_enzyme_run"
ALLOCATE = "_mlir_memref_to_llvm_aligned_alloc"
FREE = "_mlir_memref_to_llvm_free"

# An arena, in words: the first live block, the bytes in the bins, the failed check, its thread's
# guard against interrupts, room for such a guard, a jump buffer and the bins. A block starts with
# the next block, the link that points to it, its size and its bin. Its data starts at least 64
# bytes in, right after the block's own address.
_LIVE, _CACHED, _STATUS, _GUARD, SPARE_GUARD, _JUMP, _BINS, ARENA_WORDS = 0, 1, 2, 3, 4, 8, 136, 648
_NEXT, _LINK, _SIZE, _BIN = range(4)

_HUGE_BYTES = 4 << 20
_HUGE_PAGES = getattr(mmap, "MADV_HUGEPAGE", mmap.MADV_NORMAL)

_SOURCE = f"""
!p = !llvm.ptr
llvm.mlir.global internal @key(0 : i64) : i64
llvm.func @pthread_key_create(!p, !p) -> i32
llvm.func @pthread_getspecific(i64) -> !p
llvm.func @pthread_setspecific(i64, !p) -> i32
llvm.func @aligned_alloc(i64, i64) -> !p
llvm.func @free(!p)
llvm.func @madvise(!p, i64, i32) -> i32
llvm.func @_setjmp(!p) -> i32 attributes {{passthrough = ["returns_twice"]}}
llvm.func @_longjmp(!p, i32) attributes {{passthrough = ["noreturn"]}}
llvm.func @PyEval_SaveThread() -> !p
llvm.func @PyEval_RestoreThread(!p)
{interrupts.SOURCE}
llvm.func internal @start() {{
  %key = llvm.mlir.addressof @key : !p
  %null = llvm.mlir.zero : !p
  %made = llvm.call @pthread_key_create(%key, %null) : (!p, !p) -> i32
  llvm.return
}}

llvm.func internal @thread_key() -> i64 {{
  %at = llvm.mlir.addressof @key : !p
  %key = llvm.load %at : !p -> i64
  llvm.return %key : i64
}}

llvm.func internal @current() -> !p {{
  %key = llvm.call @thread_key() : () -> i64
  %arena = llvm.call @pthread_getspecific(%key) : (i64) -> !p
  llvm.return %arena : !p
}}

llvm.func internal @guard_of(%arena: !p) -> !p {{
  %guard_at = llvm.getelementptr %arena[{_GUARD}] : (!p) -> !p, i64
  %guard = llvm.load %guard_at : !p -> !p
  llvm.return %guard : !p
}}

llvm.func internal @current_guard() -> !p {{
  %arena = llvm.call @current() : () -> !p
  %guard = llvm.call @guard_of(%arena) : (!p) -> !p
  llvm.return %guard : !p
}}

llvm.func internal @is_null(%pointer: !p) -> i1 {{
  %null = llvm.mlir.zero : !p
  %is = llvm.icmp "eq" %pointer, %null : !p
  llvm.return %is : i1
}}

llvm.func internal @link(%list: !p, %block: !p) {{
  %next = llvm.load %list : !p -> !p
  %next_at = llvm.getelementptr %block[{_NEXT}] : (!p) -> !p, i64
  %link_at = llvm.getelementptr %block[{_LINK}] : (!p) -> !p, i64
  llvm.store %next, %next_at : !p, !p
  llvm.store %list, %link_at : !p, !p
  llvm.store %block, %list : !p, !p
  llvm.call @point_back(%next, %next_at) : (!p, !p) -> ()
  llvm.return
}}

llvm.func internal @unlink(%block: !p) {{
  %next_at = llvm.getelementptr %block[{_NEXT}] : (!p) -> !p, i64
  %link_at = llvm.getelementptr %block[{_LINK}] : (!p) -> !p, i64
  %next = llvm.load %next_at : !p -> !p
  %link = llvm.load %link_at : !p -> !p
  llvm.store %next, %link : !p, !p
  llvm.call @point_back(%next, %link) : (!p, !p) -> ()
  llvm.return
}}

llvm.func internal @point_back(%block: !p, %link: !p) {{
  %none = llvm.call @is_null(%block) : (!p) -> i1
  llvm.cond_br %none, ^done, ^set
^set:
  %link_at = llvm.getelementptr %block[{_LINK}] : (!p) -> !p, i64
  llvm.store %link, %link_at : !p, !p
  llvm.br ^done
^done:
  llvm.return
}}

// Gives every block in the bins back to the C library.
llvm.func internal @flush(%arena: !p) attributes {{no_inline}} {{
  %zero = arith.constant 0 : i64
  %one = arith.constant 1 : i64
  %first = arith.constant {_BINS} : i64
  %end = arith.constant {ARENA_WORDS} : i64
  %cached_at = llvm.getelementptr %arena[{_CACHED}] : (!p) -> !p, i64
  llvm.store %zero, %cached_at : i64, !p
  llvm.br ^look(%first : i64)
^look(%bin: i64):
  %list = llvm.getelementptr %arena[%bin] : (!p, i64) -> !p, i64
  %block = llvm.load %list : !p -> !p
  %empty = llvm.call @is_null(%block) : (!p) -> i1
  llvm.cond_br %empty, ^advance, ^drop
^drop:
  llvm.call @unlink(%block) : (!p) -> ()
  llvm.call @free(%block) : (!p) -> ()
  llvm.br ^look(%bin : i64)
^advance:
  %following = llvm.add %bin, %one : i64
  %more = llvm.icmp "ult" %following, %end : i64
  llvm.cond_br %more, ^look(%following : i64), ^done
^done:
  llvm.return
}}

// Large pages spare a large block most of its faults.
llvm.func internal @advise(%block: !p, %size: i64) {{
  %huge = arith.constant {_HUGE_BYTES} : i64
  %is_huge = llvm.icmp "uge" %size, %huge : i64
  llvm.cond_br %is_huge, ^ask, ^done
^ask:
  %mask = arith.constant {-mmap.PAGESIZE} : i64
  %advice = arith.constant {_HUGE_PAGES} : i32
  %address = llvm.ptrtoint %block : !p to i64
  %rounded = llvm.and %address, %mask : i64
  %page = llvm.inttoptr %rounded : i64 to !p
  %refused = llvm.call @madvise(%page, %size, %advice) : (!p, i64, i32) -> i32
  llvm.br ^done
^done:
  llvm.return
}}

// Sizes are rounded up to three significant bits, and each such size has a bin.
llvm.func internal @obtain(%arena: !p, %wanted_alignment: i64, %bytes: i64) -> !p {{
  %c1 = arith.constant 1 : i64
  %c3 = arith.constant 3 : i64
  %c6 = arith.constant 6 : i64
  %c61 = arith.constant 61 : i64
  %c64 = arith.constant 64 : i64
  %bins = arith.constant {_BINS} : i64
  %alignment = arith.maxui %wanted_alignment, %c64 : i64
  %total = llvm.add %bytes, %alignment : i64
  %last = llvm.sub %total, %c1 : i64
  %zeros = math.ctlz %last : i64
  %excess = llvm.sub %c61, %zeros : i64
  %shift = arith.maxsi %excess, %c6 : i64
  %leading = llvm.lshr %last, %shift : i64
  %steps = llvm.add %leading, %c1 : i64
  %size = llvm.shl %steps, %shift : i64
  %row = llvm.shl %shift, %c3 : i64
  %column = llvm.add %row, %leading : i64
  %bin = llvm.add %bins, %column : i64
  %list = llvm.getelementptr %arena[%bin] : (!p, i64) -> !p, i64
  %kept = llvm.load %list : !p -> !p
  %empty = llvm.call @is_null(%kept) : (!p) -> i1
  llvm.cond_br %empty, ^fresh, ^reuse
^reuse:
  llvm.call @unlink(%kept) : (!p) -> ()
  %cached_at = llvm.getelementptr %arena[{_CACHED}] : (!p) -> !p, i64
  %cached = llvm.load %cached_at : !p -> i64
  %less = llvm.sub %cached, %size : i64
  llvm.store %less, %cached_at : i64, !p
  llvm.br ^hand_out(%kept : !p)
^fresh:
  %new = llvm.call @aligned_alloc(%c64, %size) : (i64, i64) -> !p
  %refused = llvm.call @is_null(%new) : (!p) -> i1
  llvm.cond_br %refused, ^none, ^label
^none:
  llvm.call @flush(%arena) : (!p) -> ()
  llvm.return %new : !p
^label:
  llvm.call @advise(%new, %size) : (!p, i64) -> ()
  %size_at = llvm.getelementptr %new[{_SIZE}] : (!p) -> !p, i64
  %bin_at = llvm.getelementptr %new[{_BIN}] : (!p) -> !p, i64
  llvm.store %size, %size_at : i64, !p
  llvm.store %bin, %bin_at : i64, !p
  llvm.br ^hand_out(%new : !p)
^hand_out(%block: !p):
  %live = llvm.getelementptr %arena[{_LIVE}] : (!p) -> !p, i64
  llvm.call @link(%live, %block) : (!p, !p) -> ()
  %address = llvm.ptrtoint %block : !p to i64
  %low_bits = llvm.sub %alignment, %c1 : i64
  %past = llvm.and %address, %low_bits : i64
  %header = llvm.sub %alignment, %past : i64
  %data = llvm.getelementptr %block[%header] : (!p, i64) -> !p, i8
  %block_at = llvm.getelementptr %data[-1] : (!p) -> !p, i64
  llvm.store %block, %block_at : !p, !p
  llvm.return %data : !p
}}

llvm.func internal @allocate(%alignment: i64, %bytes: i64) -> !p {{
  %one = arith.constant 1 : i64
  %arena = llvm.call @current() : () -> !p
  %guard = llvm.call @guard_of(%arena) : (!p) -> !p
  llvm.call @raise_shields(%guard, %one) : (!p, i64) -> ()
  %data = llvm.call @obtain(%arena, %alignment, %bytes) : (!p, i64, i64) -> !p
  llvm.call @lower_shields(%guard, %one) : (!p, i64) -> ()
  llvm.return %data : !p
}}

// Moves a live block to its bin. When the bins are full, what they hold makes way.
llvm.func internal @retire(%arena: !p, %block: !p) {{
  %limit = arith.constant {CACHE_BYTES} : i64
  llvm.call @unlink(%block) : (!p) -> ()
  %size_at = llvm.getelementptr %block[{_SIZE}] : (!p) -> !p, i64
  %size = llvm.load %size_at : !p -> i64
  %huge = llvm.icmp "ugt" %size, %limit : i64
  llvm.cond_br %huge, ^drop, ^weigh
^drop:
  llvm.call @free(%block) : (!p) -> ()
  llvm.return
^weigh:
  %cached_at = llvm.getelementptr %arena[{_CACHED}] : (!p) -> !p, i64
  %cached = llvm.load %cached_at : !p -> i64
  %sum = llvm.add %cached, %size : i64
  %full = llvm.icmp "ugt" %sum, %limit : i64
  llvm.cond_br %full, ^make_way, ^keep(%sum : i64)
^make_way:
  llvm.call @flush(%arena) : (!p) -> ()
  llvm.br ^keep(%size : i64)
^keep(%now_cached: i64):
  llvm.store %now_cached, %cached_at : i64, !p
  %bin_at = llvm.getelementptr %block[{_BIN}] : (!p) -> !p, i64
  %bin = llvm.load %bin_at : !p -> i64
  %list = llvm.getelementptr %arena[%bin] : (!p, i64) -> !p, i64
  llvm.call @link(%list, %block) : (!p, !p) -> ()
  llvm.return
}}

// The caller's arrays come with a null allocation, so freeing one does nothing.
llvm.func internal @deallocate(%data: !p) {{
  %foreign = llvm.call @is_null(%data) : (!p) -> i1
  llvm.cond_br %foreign, ^done, ^ours
^ours:
  %one = arith.constant 1 : i64
  %arena = llvm.call @current() : () -> !p
  %guard = llvm.call @guard_of(%arena) : (!p) -> !p
  %block_at = llvm.getelementptr %data[-1] : (!p) -> !p, i64
  %block = llvm.load %block_at : !p -> !p
  llvm.call @raise_shields(%guard, %one) : (!p, i64) -> ()
  llvm.call @retire(%arena, %block) : (!p, !p) -> ()
  llvm.call @lower_shields(%guard, %one) : (!p, i64) -> ()
  llvm.br ^done
^done:
  llvm.return
}}

llvm.func internal @release(%arena: !p) {{
  %live = llvm.getelementptr %arena[{_LIVE}] : (!p) -> !p, i64
  llvm.br ^look
^look:
  %block = llvm.load %live : !p -> !p
  %none = llvm.call @is_null(%block) : (!p) -> i1
  llvm.cond_br %none, ^done, ^drop
^drop:
  llvm.call @retire(%arena, %block) : (!p, !p) -> ()
  llvm.br ^look
^done:
  llvm.return
}}

// Takes the block that holds `data` out of the arena and returns it, or null if it is not there.
llvm.func internal @detach(%arena: !p, %data: !p) -> !p {{
  %live = llvm.getelementptr %arena[{_LIVE}] : (!p) -> !p, i64
  llvm.br ^look(%live : !p)
^look(%link: !p):
  %block = llvm.load %link : !p -> !p
  %none = llvm.call @is_null(%block) : (!p) -> i1
  llvm.cond_br %none, ^done, ^compare
^compare:
  %size_at = llvm.getelementptr %block[{_SIZE}] : (!p) -> !p, i64
  %size = llvm.load %size_at : !p -> i64
  %start = llvm.ptrtoint %block : !p to i64
  %address = llvm.ptrtoint %data : !p to i64
  %distance = llvm.sub %address, %start : i64
  %holds = llvm.icmp "ult" %distance, %size : i64
  %next_at = llvm.getelementptr %block[{_NEXT}] : (!p) -> !p, i64
  llvm.cond_br %holds, ^take, ^look(%next_at : !p)
^take:
  llvm.call @unlink(%block) : (!p) -> ()
  llvm.br ^done
^done:
  llvm.return %block : !p
}}

llvm.func internal @recycle(%arena: !p, %block: !p) {{
  %live = llvm.getelementptr %arena[{_LIVE}] : (!p) -> !p, i64
  llvm.call @link(%live, %block) : (!p, !p) -> ()
  llvm.call @retire(%arena, %block) : (!p, !p) -> ()
  llvm.return
}}

llvm.func internal @fail(%check: i64) {{
  %zero = arith.constant 0 : i64
  %one = arith.constant 1 : i32
  %arena = llvm.call @current() : () -> !p
  %guard = llvm.call @guard_of(%arena) : (!p) -> !p
  llvm.call @set_exposure(%guard, %zero) : (!p, i64) -> ()
  %status_at = llvm.getelementptr %arena[{_STATUS}] : (!p) -> !p, i64
  llvm.store %check, %status_at : i64, !p
  %jump = llvm.getelementptr %arena[{_JUMP}] : (!p) -> !p, i64
  llvm.call @_longjmp(%jump, %one) : (!p, i32) -> ()
  llvm.unreachable
}}

// Calls an entry, whose results go to the start of its frame. Returns the failed check, or 0.
llvm.func internal @run_and_keep(%arena: !p, %entry: !p, %frame: !p) -> i64 {{
  %zero = arith.constant 0 : i64
  %one = arith.constant 1 : i64
  %three = arith.constant 3 : i64
  %direct = arith.constant 0 : i32
  %packed = llvm.alloca %three x !p : (i64) -> !p
  %results_at = llvm.getelementptr %packed[1] : (!p) -> !p, i64
  %frame_at = llvm.getelementptr %packed[2] : (!p) -> !p, i64
  llvm.store %frame_at, %packed : !p, !p
  llvm.store %frame, %results_at : !p, !p
  llvm.store %frame, %frame_at : !p, !p
  %status_at = llvm.getelementptr %arena[{_STATUS}] : (!p) -> !p, i64
  llvm.store %zero, %status_at : i64, !p
  %key = llvm.call @thread_key() : () -> i64
  %outer = llvm.call @current() : () -> !p
  %is_outermost = llvm.call @is_null(%outer) : (!p) -> i1
  llvm.cond_br %is_outermost, ^post, ^inherit
^post:
  %spare = llvm.getelementptr %arena[{SPARE_GUARD}] : (!p) -> !p, i64
  %posted = llvm.call @post_guard(%spare) : (!p) -> !p
  llvm.br ^enter(%posted : !p)
^inherit:
  %inherited = llvm.call @guard_of(%outer) : (!p) -> !p
  llvm.br ^enter(%inherited : !p)
^enter(%guard: !p):
  %guard_at = llvm.getelementptr %arena[{_GUARD}] : (!p) -> !p, i64
  llvm.store %guard, %guard_at : !p, !p
  %shielded = llvm.call @exposure(%guard) : (!p) -> i64
  %entered = llvm.call @pthread_setspecific(%key, %arena) : (i64, !p) -> i32
  %jump = llvm.getelementptr %arena[{_JUMP}] : (!p) -> !p, i64
  %way = llvm.call @_setjmp(%jump) : (!p) -> i32
  %is_direct = llvm.icmp "eq" %way, %direct : i32
  llvm.cond_br %is_direct, ^call, ^done
^call:
  llvm.call @set_exposure(%guard, %one) : (!p, i64) -> ()
  llvm.call %entry(%packed) : !p, (!p) -> ()
  llvm.br ^done
^done:
  llvm.call @set_exposure(%guard, %shielded) : (!p, i64) -> ()
  %left = llvm.call @pthread_setspecific(%key, %outer) : (i64, !p) -> i32
  %status = llvm.load %status_at : !p -> i64
  llvm.return %status : i64
}}

llvm.func internal @run(%arena: !p, %entry: !p, %frame: !p) -> i64 {{
  %status = llvm.call @run_and_keep(%arena, %entry, %frame) : (!p, !p, !p) -> i64
  llvm.call @release(%arena) : (!p) -> ()
  llvm.return %status : i64
}}
""" + "".join(
    f"""
llvm.func internal @{name}_without_gil(%arena: !p, %entry: !p, %frame: !p) -> i64 {{
  %state = llvm.call @PyEval_SaveThread() : () -> !p
  %status = llvm.call @{name}(%arena, %entry, %frame) : (!p, !p, !p) -> i64
  llvm.call @PyEval_RestoreThread(%state) : (!p) -> ()
  llvm.return %status : i64
}}"""
    for name in ("run", "run_and_keep")
)

_SYMBOLS = {RUN: "run", ALLOCATE: "allocate", FREE: "deallocate", FAIL: "fail"} | interrupts.EXPORTS
_FOR_PYTHON = "detach recycle release run_without_gil run_and_keep_without_gil start watch".split()

Arena = ctypes.Array[ctypes.c_uint64]


class Support:
    """The compiled runtime, and the arenas that no call is using."""

    def __init__(self) -> None:
        address = compile_native(_SOURCE, [*_SYMBOLS.values(), *_FOR_PYTHON])
        pointer = ctypes.c_void_p
        ctypes.CFUNCTYPE(None)(address["start"])()
        interrupts.start_nudging(address)
        # Only after such a function does ctypes raise what a signal handler has raised within it.
        runner = ctypes.PYFUNCTYPE(ctypes.c_int64, pointer, pointer, pointer)
        self.run = runner(address["run_without_gil"])
        self.run_and_keep = runner(address["run_and_keep_without_gil"])
        self.release = ctypes.CFUNCTYPE(None, pointer)(address["release"])
        self.detach = ctypes.CFUNCTYPE(pointer, pointer, pointer)(address["detach"])
        self.recycle = ctypes.CFUNCTYPE(None, pointer, pointer)(address["recycle"])
        self.symbols = {symbol: address[name] for symbol, name in _SYMBOLS.items()}
        self.idle: list[Arena] = []
        self._new_arena = ctypes.c_uint64 * ARENA_WORDS

    def take_arena(self) -> Arena:
        try:
            return self.idle.pop()
        except IndexError:
            return self._new_arena()


class Block:
    """Memory that a call left to a result. It goes back to an arena when the result is dropped."""

    def __init__(self, native: Support, address: int) -> None:
        self._native, self._address = native, address

    def __del__(self) -> None:
        arena = self._native.take_arena()
        self._native.recycle(arena, self._address)
        self._native.idle.append(arena)


support = once(Support)
