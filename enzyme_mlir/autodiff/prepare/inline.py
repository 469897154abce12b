"""Inlining, for functions that MLIR's inliner refuses because they hold enzyme ops."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence

from mlir import ir

from enzyme_mlir.analysis.calls import Symbols, post_order
from enzyme_mlir.ir import build, hlo, rewrite, walk

_UNKNOWN = ("enzyme.", *hlo.PREFIXES)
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


def move_body(function: ir.Operation, operands: Sequence[ir.Value]) -> list[ir.Value]:
    """Move the ops of a function that nothing calls here, using it up. Return its results."""
    results = rewrite.move_block(walk.body(function), operands)
    walk.terminator(walk.body(function)).erase()
    return results


def inline_calls(
    function: ir.Operation,
    target: Callable[[ir.Operation], ir.Operation | None],
    growth: float = _GROWTH,
) -> None:
    """Inline what `function` calls, and so on, but for recursion and too much `growth`.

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
        if caller not in recursive and (sites[caller] == 1 or size * sites[caller] <= growth):
            chosen.add(caller)

    work = walk.named(function, "func.call")
    while work:
        call = work.pop()
        callee = target(call)
        if callee is not None and callee in chosen:
            for op in inline_call(call, callee):
                if op.name == "func.call" or len(op.regions):
                    work += walk.named(op, "func.call")


def inline_around_enzyme_ops(module: ir.Operation) -> None:
    """Do what `--inline` declines: callees with enzyme ops, and calls inside region requests."""
    symbols = Symbols(module)

    def target(call: ir.Operation) -> ir.Operation | None:
        callee, around = symbols.callee(call), [op.name for op in walk.ancestors(call)]
        if callee is None or "no_inline" in call.attributes or "no_inline" in callee.attributes:
            return None
        # The symbols of an affine op must be defined at the top level of a function.
        fits = around[0] == "func.func" or not walk.prefixed(callee, "affine.")
        is_declined = any(x.startswith(_UNKNOWN) for x in around) or walk.prefixed(
            callee, *_UNKNOWN
        )
        return callee if fits and is_declined and len(walk.blocks(callee)) == 1 else None

    functions = [op for op in walk.ops(walk.body(module)) if op.name == "func.func"]
    for function in post_order(functions, symbols.callees):
        inline_calls(function, target, math.inf)
