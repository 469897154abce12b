"""Stopping a recursion before it exhausts the stack.

Before a call within a cycle, the caller compares the address of its frame with the thread's limit.
The calls hand that down as an argument: asking the runtime costs as much as a small function does.
"""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.backends.cpu.failures import Failures, icmp
from enzyme_mlir.backends.cpu.llvm.call_graph import (
    CALLS,
    CallGraph,
    add_argument,
    add_operands,
    function_of,
)
from enzyme_mlir.codegen import symbols
from enzyme_mlir.ir import build, llvm, types, walk
from enzyme_mlir.runtime.stack import LIMIT

_DECLARATION = f"""llvm.func @{LIMIT}() -> i64
    attributes {{passthrough = [["memory", "0"], "nounwind", "willreturn"]}}"""


def stack_limit(module: ir.Operation) -> ir.Operation:
    """Return the function that gives the lowest address which the thread's stack may reach."""
    return symbols.add_missing(module, _DECLARATION)[LIMIT]


def guard_recursion(module: ir.Operation, failures: Failures) -> None:
    calls = CallGraph(module)
    if not (recursive := calls.recursive()):
        return
    ask = stack_limit(module)
    handed = {x: add_argument(x, types.integer(64)) for x in recursive if x not in calls.fixed}

    def limit_in(function: ir.Operation) -> ir.Value:
        if function in handed:
            return handed[function]
        return symbols.call(ask, [], [types.integer(64)]).result

    recurring = {*calls.indirect, *(call for callee in recursive for call in calls.sites[callee])}
    for function in recursive:
        with build.at_start(walk.body(function)):
            frame = llvm.alloca(types.integer(8))
        for call in filter(recurring.__contains__, walk.named(function, *CALLS)):
            with build.before(call):
                # The address escapes, so LLVM cannot make a loop of an endless recursion.
                is_deep = icmp("ult", llvm.address(frame), limit_in(function))
                failures.refuse(is_deep, "the recursion through this call exhausts the stack")
    for call in (call for function in handed for call in calls.sites[function]):
        with build.before(call):
            limit = limit_in(function_of(call))
        add_operands(call, [limit])
