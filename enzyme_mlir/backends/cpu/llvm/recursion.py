"""Stopping a recursion before it exhausts the stack.

Before a call within a cycle, the caller compares the address of its frame with the thread's limit.
The calls hand that down as an argument: asking the runtime costs as much as a small function does.
"""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.analysis.calls import recursive_among
from enzyme_mlir.backends.cpu.library import Library
from enzyme_mlir.backends.cpu.llvm.call_graph import (
    CALLS,
    CallGraph,
    add_argument,
    add_operands,
    function_of,
)
from enzyme_mlir.backends.cpu.llvm.words import icmp
from enzyme_mlir.ir import build, llvm, types, walk
from enzyme_mlir.runtime.native import STACK_LIMIT


def stack_limit(library: Library) -> ir.Value:
    """Build the lowest address which the thread's stack may reach."""
    return library.call(STACK_LIMIT, [], [types.integer(64)]).result


def check_recursion(module: ir.Operation) -> None:
    """Check the depth of the stack before each call within a cycle.

    llvm.func @f() {        llvm.func @f(%limit: i64) {
      llvm.call @f()   =>     cf.assert (%frame >= %limit), "…"
    }                         llvm.call @f(%limit) }
    """
    calls = CallGraph(module)
    if not (recursive := recursive_among(calls.callees)):
        return
    library = Library(module)
    handed = {x: add_argument(x, types.integer(64)) for x in recursive if x not in calls.fixed}

    def limit_in(function: ir.Operation) -> ir.Value:
        return handed[function] if function in handed else stack_limit(library)

    recurring = {*calls.indirect, *(call for callee in recursive for call in calls.sites[callee])}
    for function in recursive:
        with build.at_start(walk.body(function)):
            frame = llvm.alloca(types.integer(8))
        for call in filter(recurring.__contains__, walk.named(function, *CALLS)):
            with build.before(call):
                # The address escapes, so LLVM cannot make a loop of an endless recursion.
                has_room = icmp("uge", llvm.address(frame), limit_in(function))
                build.require(has_room, "the recursion through this call exhausts the stack")
    for call in (call for function in handed for call in calls.sites[function]):
        with build.before(call):
            limit = limit_in(function_of(call))
        add_operands(call, [limit])
