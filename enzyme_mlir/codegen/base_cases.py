"""Partial inlining of recursion: a function's base case is inlined where it calls itself.

    func @f(%n)                          func @f(%n)
      if %n == 0 { base }                  if %n == 0 { base } else { call @rest(%n) }
      else { for { call @f(%n - 1) } }   func @rest(%n)
                                   =>      if %n - 1 == 0 { for { base } }
                                           else { for { call @rest(%n - 1) } }

It helps any small function that branches into several calls of itself, since most of those calls
then reach the base case: divide and conquer, walks of trees, enumerations, and their derivatives.
Where the calls share one test, as here, it is unswitched. The new function then has the form of the
old, and the levels above the last go the same way.
"""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.autodiff.iterations import isolate
from enzyme_mlir.autodiff.prepare.inline import inline_call
from enzyme_mlir.autodiff.tidy.invariants import hoist_invariants
from enzyme_mlir.dialect.mlir_passes import run_passes
from enzyme_mlir.ir import build, rewrite, types, walk

_LEVELS = 3
_MAX_OPS = 500
"""The size to which a function may grow."""


def inline_base_cases(module: ir.Operation) -> None:
    recursive = (
        function
        for call in walk.named(module, "func.call")
        for function in walk.ancestors(call)
        if function.name == "func.func" and _is_call_of(call, function)
    )
    for function in dict.fromkeys(recursive):
        # Copies of a buffer would not fit the small frame of a recursive function.
        if "no_inline" in function.attributes or walk.named(function, *behaviour.ALLOCATIONS):
            continue
        for _ in range(_LEVELS):
            if (branch := _recursive_branch(function)) is None:
                break
            function = _peel(function, branch)


def _is_call_of(call: ir.Operation, function: ir.Operation) -> bool:
    return walk.text(call, "callee") == walk.symbol_name(function)


def _calls(op: ir.Operation, function: ir.Operation) -> list[ir.Operation]:
    return [call for call in walk.named(op, "func.call") if _is_call_of(call, function)]


def _recursive_branch(function: ir.Operation) -> ir.Block | None:
    """Return the branch that holds all the calls of `function` to itself, if it may be copied."""
    holders = [op for op in walk.ops(walk.body(function)) if _calls(op, function)]
    if len(walk.blocks(function)) > 1 or [op.name for op in holders] != ["scf.if"]:
        return None
    sides = [x for x in walk.blocks(holders[0]) if any(_calls(op, function) for op in walk.ops(x))]
    if len(sides) > 1:
        return None
    branch, calls = sides[0], _calls(function, function)
    inside = sum(len(walk.nested(op)) for op in walk.ops(branch))
    grown = 2 * inside + len(calls) * (len(walk.nested(function)) - inside)
    return branch if grown <= _MAX_OPS else None


def _peel(function: ir.Operation, branch: ir.Block) -> ir.Operation:
    """Move `branch` to a new function, and inline there what is left. Return the new function."""
    with build.after(function):
        rest = build.function(f"{walk.symbol_name(function)}.rest", [], [])
    ir.SymbolTable(function.block.owner).insert(rest)
    end = walk.terminator(branch)
    with ir.InsertionPoint(walk.body(rest)), end.location:
        build.op("func.return", rewrite.move_block(branch, []))
    given = isolate(rest)
    with build.before(end), _calls(rest, function)[0].location:
        build.op("scf.yield", list(build.call(rest, given).results))
    end.erase()
    for call in _calls(rest, function):
        inline_call(call, function)
    hoist_invariants(rest)
    run_passes(rest, "cse")
    _unswitch(rest)
    return rest


def _unswitch(function: ir.Operation) -> None:
    """If one condition guards every recursive call, branch on it before the first."""
    block, calls = walk.body(function), _calls(function, function)
    conditions = {call.block.owner.operands[0] for call in calls}
    if len(conditions) != 1 or walk.block_of(condition := conditions.pop()) != block:
        return
    *ops, end = walk.ops(block)
    tail = ops[next(k for k, op in enumerate(ops) if _calls(op, function)) :]

    def given(outcome: bool) -> list[ir.Value]:
        values = {condition: build.constant(outcome, types.integer(1))}
        for op in tail:
            rewrite.clone(op, values)
        return [values.get(x, x) for x in end.operands]

    with build.before(end):
        choice = build.if_else(condition, lambda: given(True), lambda: given(False))
        build.op("func.return", list(choice.results))
    for op in (end, *reversed(tail)):
        op.erase()
    run_passes(function, "canonicalize")
