"""Removing what a program no longer needs of the enzyme dialect."""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.autodiff.lower import lower_to_stock, stack_buffers
from enzyme_mlir.autodiff.references import reachable
from enzyme_mlir.autodiff.requests.regions import CALL_FORMS, REGION_FORMS
from enzyme_mlir.dialect.callees import MODULES, module_of
from enzyme_mlir.dialect.constraints import STACK_OR_CELL
from enzyme_mlir.ir import rewrite, walk

MEMORY_OPS = (*stack_buffers.NAMES, "enzyme.read", "enzyme.write")


def _to_be_differentiated(root: ir.Operation) -> set[ir.Operation]:
    """Return ops, among them all those in `root` that a pending request may differentiate."""
    pending: set[ir.Operation] = set()
    for module in walk.named(root, *MODULES) or [module_of(root)]:
        requests = walk.named(module, *CALL_FORMS, *REGION_FORMS, "enzyme.jacobian")
        for holder in reachable(module, requests):
            pending.update(walk.nested(holder)[1:])
    return pending


def _shares_stacks(function: ir.Operation) -> bool:
    """Whether a stack or cell passes between `function` and another."""
    passed = [x for call in walk.named(function, "func.call") for x in call.operands]
    passed += [x for block in walk.blocks(function) for x in block.arguments]
    return any(STACK_OR_CELL.holds(value.type) for value in passed)


def remove_unnecessary_ops(root: ir.Operation) -> None:
    """Remove `ignore_derivatives`, stacks and cells, but not before they are differentiated."""
    pending = _to_be_differentiated(root)
    for op in walk.named(root, "enzyme.ignore_derivatives"):
        if op not in pending:
            rewrite.replace(op, list(op.operands))
    if root.name not in MODULES and _shares_stacks(root):
        return
    if pending.isdisjoint(walk.named(root, *MEMORY_OPS)):
        lower_to_stock(root, MEMORY_OPS)
