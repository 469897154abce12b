"""Readies the rules that functions name in their attributes, for the drivers to call.

A call of a function that has a rule is never inlined or given another callee. It stays in every
derivative and batch that is made, so the next derivative finds the rule too.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from mlir import ir

from enzyme_mlir.analysis.activity import Activity
from enzyme_mlir.autodiff.prepare.inline import inline_call
from enzyme_mlir.autodiff.references import reachable
from enzyme_mlir.autodiff.workspace import Workspace
from enzyme_mlir.dialect.custom_rules import READONLY
from enzyme_mlir.errors import error_at
from enzyme_mlir.ir import build, rewrite, walk

_INLINE_MARK = "enzyme.inline"
_TRANSIENT_MARK = "enzyme.transient"


def call(rule: ir.Operation, operands: Sequence[ir.Value]) -> list[ir.Value]:
    """Build a call that is inlined by `finish`, once no analysis or planner has to see into it."""
    made = build.call(rule, operands)
    made.attributes[_INLINE_MARK] = ir.UnitAttr.get()
    return list(made.results)


def finish(workspace: Workspace, root: ir.Operation) -> None:
    """Inline the rules that a finished derivative calls, and remove its transient ops."""
    for function in workspace.closure(root):
        for op in transient_ops(workspace, function):
            rewrite.replace(op, [op.operands[0]])
        for op in walk.named(function, "func.call"):
            if _INLINE_MARK in op.attributes:
                inline_call(op, workspace.symbols[walk.text(op, "callee")])


def refuse_active_globals(
    workspace: Workspace, activity: Activity, globals_: Mapping[int, ir.Operation]
) -> None:
    """A rule knows only its arguments. `globals_` are by the argument that stands for each."""
    symbols, nodes = workspace.symbols, activity.graph.arguments
    varied = [x for position, x in globals_.items() if nodes[position] in activity.varied]
    for function in workspace.closure(activity.graph.function) if varied else ():
        for op in walk.named(function, "func.call"):
            callee = symbols.ruled_callee(op)
            for used in reachable(symbols.module, [callee] if callee else []):
                if used in varied:
                    problem = f"it has a rule, and uses the active global @{walk.symbol_name(used)}"
                    raise error_at(op, f"cannot differentiate this call: {problem}")


def rule_of(workspace: Workspace, function: ir.Operation, attribute: str) -> ir.Operation:
    return workspace.symbols[walk.text(function, attribute)]


def caller(
    workspace: Workspace, function: ir.Operation, readonly: Sequence[int] = ()
) -> ir.Operation:
    """Return a function that only calls `function`, which does not write `readonly`."""
    if function.name != "func.func":
        raise error_at(function, "a request can name an 'llvm.func' only if that has no rule")
    with function.location:
        outer = workspace.caller(function, "caller")
    if readonly and not walk.has_body(function):
        walk.ops(walk.body(outer))[0].attributes[READONLY] = build.i64s(readonly)
    return outer


def transient(value: ir.Value) -> ir.Value:
    """Mark the op of `value` to steer one derivative, and then give way to its first operand."""
    value.owner.attributes[_TRANSIENT_MARK] = ir.UnitAttr.get()
    return value


def transient_ops(workspace: Workspace, function: ir.Operation) -> list[ir.Operation]:
    ops = walk.nested(function) if workspace.has_transients else ()
    return [op for op in ops if _TRANSIENT_MARK in op.attributes]
