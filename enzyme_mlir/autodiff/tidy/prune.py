"""Removes what canonicalization can't: carries that only feed themselves, and unread buffers.

A derivative often leaves the primal's results unneeded, and with them much of the primal.
"""

from __future__ import annotations

from collections.abc import Sequence

from mlir import ir

from enzyme_mlir.analysis import behaviour, flow, joins
from enzyme_mlir.analysis.aliasing import Aliasing
from enzyme_mlir.autodiff.tidy.simplify import simplify
from enzyme_mlir.autodiff.workspace import Workspace
from enzyme_mlir.ir import types, walk

_OVERWRITES = ("memref.store", "enzyme.write", "linalg.fill")


def simplify_and_prune(workspace: Workspace, functions: Sequence[ir.Operation]) -> None:
    for function in functions:
        simplify(function)
    for function in functions:
        if _prune(workspace, function):
            simplify(function)


def _prune(workspace: Workspace, function: ir.Operation) -> bool:
    """Cut dead cycles and stores in a normalized function. Return whether there were any."""
    changed = _drop_ruled_calls(workspace, function)
    if not walk.named(function, *joins.STRUCTURED, "memref.alloc", "memref.alloca"):
        return changed
    aliasing = workspace.aliasing.of(function)
    live = _live(aliasing)
    for op in aliasing.ops:
        if op.name in ("scf.for", "scf.while"):
            for join in joins.joins(op):
                if not types.is_handle(join.targets[0].type) and live.isdisjoint(join.targets):
                    changed |= _cut(join)
    for op in [op for op in aliasing.ops if _is_overwrite(op) and op not in live]:
        op.erase()
        changed = True
    return changed


def _drop_ruled_calls(workspace: Workspace, function: ir.Operation) -> bool:
    """Erase the idle calls of functions with custom rules, which inlining could not dissolve."""
    calls = [op for op in walk.named(function, "func.call") if workspace.symbols.ruled_callee(op)]
    if not calls:
        return False
    aliasing, changed = workspace.aliasing.of(function), False
    for op in reversed(calls):
        effects = aliasing.own_effects(op)
        is_idle = len(op.results) and not (effects.writes or effects.frees or effects.opaque)
        if is_idle and not any(map(walk.is_used, op.results)):
            op.erase()
            changed = True
    return changed


def _is_overwrite(op: ir.Operation) -> bool:
    return op.name in _OVERWRITES and not len(op.results)


def _live(aliasing: Aliasing) -> set[flow.Node]:
    """Return the values, ops and memories that something outside the function depends on."""
    needs: dict[flow.Node, list[flow.Node]] = {}
    roots: list[flow.Node] = [
        x for x in aliasing.memories() if not x.is_local or x.travels or x.shared
    ]

    def depend(node: flow.Node, others: list[flow.Node]) -> None:
        needs.setdefault(node, []).extend(others)

    for op in aliasing.ops:
        structured, parent = op.name in joins.STRUCTURED, op.parent
        assert parent is not None
        if structured:
            depend(op, [parent, *joins.controls(op)])
            for join in joins.joins(op):
                for target in join.targets:
                    depend(target, [op, *(use.value for use in join.sources)])
            continue
        if op.name in ("scf.yield", "scf.condition") and parent.name in joins.STRUCTURED:
            continue
        effects = aliasing.own_effects(op)
        depend(op, [parent, *op.operands, *effects.reads])
        for result in op.results:
            depend(result, [op])
        if _is_overwrite(op):
            depend(aliasing.memory(op.operands[1]), [op])
        elif effects.writes or effects.opaque or not len(op.results) or op.name == "func.call":
            if op.name == "func.call":
                depend(op, [aliasing.memory(x) for x in behaviour.handles(op.operands)])
            if parent.name in joins.STRUCTURED or parent == aliasing.function:
                roots.append(op)
            else:
                depend(parent, [op])
                roots += [parent] * bool(effects.writes or effects.opaque or op.name == "cf.assert")
    return flow.reachable(needs, roots)


def _cut(join: joins.Join) -> bool:
    """Have a dead carry keep its first value, so that canonicalization removes it."""
    if len(join.sources) == 1 or join.sources[0].value == join.sources[1].value:
        return False
    first, (end, position) = join.sources
    end.operands[position] = first.value
    return True
