"""Inlining, for functions that MLIR's inliner refuses because they hold enzyme ops."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

from mlir import ir

from enzyme_mlir.analysis.calls import post_order
from enzyme_mlir.ir import build, rewrite, walk

_GROWTH = 5000
"""The number of ops to which the inlined copies of a function with several callers may add up."""


def inline_call(call: ir.Operation, callee: ir.Operation) -> list[ir.Operation]:
    """Replace `call` by a copy of the one block of `callee`. Return the ops of the copy."""
    values: rewrite.ValueMap = dict(zip(walk.body(callee).arguments, call.operands, strict=True))
    *body, last = walk.ops(walk.body(callee))
    with build.before(call):
        copies = [rewrite.clone(op, values) for op in body]
    rewrite.replace(call, [values.get(operand, operand) for operand in last.operands])
    return copies


def absorb_call(call: ir.Operation, callee: ir.Operation) -> None:
    """Inline a call in a function's one block, using up `callee`.

    The caller's ops move into the callee's block, so the size of the callee costs nothing.
    """
    outer, inner = call.block, walk.body(callee)
    for argument, operand in zip(inner.arguments, call.operands, strict=True):
        argument.replace_all_uses_with(operand)
    for position in reversed(range(len(inner.arguments))):
        inner.erase_argument(position)
    for argument in outer.arguments:
        argument.replace_all_uses_with(inner.add_argument(argument.type, argument.location))
    ops, first, end = walk.ops(outer), inner.operations[0], walk.terminator(inner)
    for op in ops[: ops.index(call)]:
        op.move_before(first)
    for op in ops[ops.index(call) + 1 :]:
        op.move_before(end)
    rewrite.replace(call, list(end.operands))
    end.erase()
    inner.append_to(outer.region)
    outer.append_to(callee.regions[0])


def inline_calls(
    function: ir.Operation, target: Callable[[ir.Operation], ir.Operation | None]
) -> None:
    """Inline what `function` calls, and so on, but for recursion and too much growth.

    `target` gives the one-block body to use for a call, or None if the call must stay.
    """
    calls: dict[ir.Operation, list[ir.Operation]] = {}

    def callees(caller: ir.Operation) -> list[ir.Operation]:
        found = map(target, walk.named(caller, "func.call"))
        calls[caller] = [callee for callee in found if callee is not None]
        return calls[caller]

    *order, _ = post_order([function], callees)
    sites = Counter(callee for called in calls.values() for callee in called)
    sizes: dict[ir.Operation, int] = {}
    recursive: set[ir.Operation] = set()
    chosen: set[ir.Operation] = set()
    for caller in order:
        recursive.update(callee for callee in calls[caller] if callee not in sizes)
        size = len(walk.nested(caller)) + sum(sizes[x] for x in calls[caller] if x in chosen)
        sizes[caller] = size
        if caller not in recursive and (sites[caller] == 1 or size * sites[caller] <= _GROWTH):
            chosen.add(caller)

    work = walk.named(function, "func.call")
    while work:
        call = work.pop()
        callee = target(call)
        if callee is not None and callee in chosen:
            for op in inline_call(call, callee):
                if op.name == "func.call" or len(op.regions):
                    work += walk.named(op, "func.call")
