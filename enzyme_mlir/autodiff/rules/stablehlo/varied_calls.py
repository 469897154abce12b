"""Tells custom calls which of their operands vary, since a derivative rule may give other results.

The drivers do not come to a call whose derivative is not needed, and may copy it before they come.
"""

from __future__ import annotations

from collections.abc import Iterator

from mlir import ir

from enzyme_mlir.analysis.flow import Marks, positions
from enzyme_mlir.autodiff.rules.stablehlo.hints import TARGETS, Target
from enzyme_mlir.autodiff.workspace import Variants, Workspace, retarget
from enzyme_mlir.ir import walk


def _listeners(function: ir.Operation) -> Iterator[tuple[ir.Operation, Target]]:
    for op in walk.named(function, "stablehlo.custom_call"):
        target = TARGETS.get(walk.text(op, "call_target_name"))
        if target is not None and target.has_own_primal(op):
            yield op, target


def tell_varied(workspace: Workspace, root: ir.Operation, arguments: tuple[int, ...]) -> None:
    """Change `root`, whose `arguments` vary, in place. Its callees are copied."""
    symbols = workspace.symbols
    holders: set[ir.Operation] = set()
    for function in workspace.closure(root):
        if any(_listeners(function)) or not holders.isdisjoint(symbols.callees(function)):
            holders.add(function)

    def define(key: tuple[ir.Operation, tuple[int, ...]], function: ir.Operation) -> None:
        varied = workspace.activity(function, Marks(key[1], ())).varied
        for op, target in _listeners(function):
            target.vary(op, positions(op.operands, varied))
        for call in walk.named(function, "func.call"):
            callee, given = symbols.callee(call), positions(call.operands, varied)
            if callee in holders and given:
                retarget(call, copies[callee, given])

    if root in holders:
        copies = Variants(lambda key: workspace.copy(key[0], "varied"), define)
        define((root, arguments), root)
        copies.finish()
