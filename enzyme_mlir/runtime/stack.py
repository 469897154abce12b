"""How far down its stack a thread may recurse."""

from __future__ import annotations

import ctypes
import sys

from enzyme_mlir.runtime.engines import compile_native, once
from enzyme_mlir.runtime.interrupts import SHIELD, UNSHIELD
from enzyme_mlir.runtime.support import support

LIMIT = "_mlir_enzyme_stack_limit"
"""`limit()` returns the lowest address at which a recursion may have a frame."""

_RESERVE_BYTES = 1 << 20
"""Left for what the last frame calls, or a quarter of the stack if that is less."""
_MAX_BYTES = 1 << 30
"""How much is used of a stack that has no limit."""

_EXTENT_ON_LINUX = """
llvm.func @pthread_getattr_np(!p, !p) -> i32
llvm.func @pthread_attr_getstack(!p, !p, !p) -> i32
llvm.func @pthread_attr_destroy(!p) -> i32
llvm.func internal @find_extent(%thread: !p, %bottom_at: !p, %size_at: !p) {
  %zero = arith.constant 0 : i32
  %words = arith.constant 32 : i64
  %options = llvm.alloca %words x i64 : (i64) -> !p
  %status = llvm.call @pthread_getattr_np(%thread, %options) : (!p, !p) -> i32
  %is_found = llvm.icmp "eq" %status, %zero : i32
  llvm.cond_br %is_found, ^read, ^done
^read:
  %0 = llvm.call @pthread_attr_getstack(%options, %bottom_at, %size_at) : (!p, !p, !p) -> i32
  %1 = llvm.call @pthread_attr_destroy(%options) : (!p) -> i32
  llvm.br ^done
^done:
  llvm.return
}"""
_EXTENT_ON_MACOS = """
llvm.func @pthread_get_stackaddr_np(!p) -> i64
llvm.func @pthread_get_stacksize_np(!p) -> i64
llvm.func internal @find_extent(%thread: !p, %bottom_at: !p, %size_at: !p) {
  %top = llvm.call @pthread_get_stackaddr_np(%thread) : (!p) -> i64
  %size = llvm.call @pthread_get_stacksize_np(%thread) : (!p) -> i64
  %bottom = llvm.sub %top, %size : i64
  llvm.store %bottom, %bottom_at : i64, !p
  llvm.store %size, %size_at : i64, !p
  llvm.return
}"""

_SOURCE = f"""
!p = !llvm.ptr
llvm.mlir.global internal @key(0 : i64) : i64
llvm.func @{SHIELD}(i64)
llvm.func @{UNSHIELD}(i64)
llvm.func @pthread_self() -> !p
llvm.func @pthread_key_create(!p, !p) -> i32
llvm.func @pthread_getspecific(i64) -> i64
llvm.func @pthread_setspecific(i64, i64) -> i32
{_EXTENT_ON_MACOS if sys.platform == "darwin" else _EXTENT_ON_LINUX}

llvm.func internal @start() {{
  %key = llvm.mlir.addressof @key : !p
  %null = llvm.mlir.zero : !p
  %made = llvm.call @pthread_key_create(%key, %null) : (!p, !p) -> i32
  llvm.return
}}

// Each thread asks the system once. A stack that it does not describe has the limit 0.
llvm.func internal @limit() -> i64 {{
  %zero = arith.constant 0 : i64
  %one = arith.constant 1 : i64
  %two = arith.constant 2 : i64
  %bottom_at = llvm.alloca %one x i64 : (i64) -> !p
  %size_at = llvm.alloca %one x i64 : (i64) -> !p
  %key_at = llvm.mlir.addressof @key : !p
  %key = llvm.load %key_at : !p -> i64
  %known = llvm.call @pthread_getspecific(%key) : (i64) -> i64
  %is_known = llvm.icmp "ne" %known, %zero : i64
  llvm.cond_br %is_known, ^done(%known : i64), ^ask
^ask:
  llvm.call @{SHIELD}(%one) : (i64) -> ()
  llvm.store %zero, %bottom_at : i64, !p
  llvm.store %zero, %size_at : i64, !p
  %thread = llvm.call @pthread_self() : () -> !p
  llvm.call @find_extent(%thread, %bottom_at, %size_at) : (!p, !p, !p) -> ()
  %bottom = llvm.load %bottom_at : !p -> i64
  %size = llvm.load %size_at : !p -> i64
  %most_reserved = arith.constant {_RESERVE_BYTES} : i64
  %most_used = arith.constant {_MAX_BYTES} : i64
  %quarter = llvm.lshr %size, %two : i64
  %reserve = arith.minui %quarter, %most_reserved : i64
  %rest = llvm.sub %size, %reserve : i64
  %usable = arith.minui %rest, %most_used : i64
  %top = llvm.add %bottom, %size : i64
  %found = llvm.sub %top, %usable : i64
  %0 = llvm.call @pthread_setspecific(%key, %found) : (i64, i64) -> i32
  llvm.call @{UNSHIELD}(%one) : (i64) -> ()
  llvm.br ^done(%found : i64)
^done(%limit: i64):
  llvm.return %limit : i64
}}
"""


@once
def limit_address() -> int:
    address = compile_native(_SOURCE, ["start", "limit"], support().symbols)
    ctypes.CFUNCTYPE(None)(address["start"])()
    return address["limit"]
