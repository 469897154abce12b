"""Removing what a program no longer needs of the enzyme dialect."""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.autodiff.lower import lower_to_stock, stack_buffers
from enzyme_mlir.autodiff.references import reachable
from enzyme_mlir.autodiff.requests.regions import CALL_FORMS, REGION_FORMS
from enzyme_mlir.dialect.attributes import activity_array
from enzyme_mlir.dialect.callees import MODULES, Callees, callee_type, module_of
from enzyme_mlir.dialect.constraints import STACK_OR_SLOT
from enzyme_mlir.dialect.requests import Activity, Role, derivative_of, signature
from enzyme_mlir.dialect.verifier import region_type
from enzyme_mlir.ir import build, rewrite, walk

MEMORY_OPS = (*stack_buffers.NAMES, "enzyme.read", "enzyme.write")
_WITHOUT_PRIMAL = {
    Activity.CONST: Activity.CONSTNONEED,
    Activity.DUP: Activity.DUPNONEED,
    Activity.ACTIVE: Activity.ACTIVENONEED,
}


def _to_be_differentiated(root: ir.Operation) -> set[ir.Operation]:
    """Return ops, among them all those in `root` that a pending request may differentiate."""
    pending: set[ir.Operation] = set()
    for module in walk.named(root, *MODULES) or [module_of(root)]:
        requests = walk.named(module, *CALL_FORMS, *REGION_FORMS, "enzyme.jacobian")
        for holder in reachable(module, requests):
            pending.update(walk.nested(holder)[1:])
    return pending


def _shares_stacks(function: ir.Operation) -> bool:
    """Whether a stack or slot passes between `function` and another."""
    passed = [x for call in walk.named(function, "func.call") for x in call.operands]
    passed += [x for block in walk.blocks(function) for x in block.arguments]
    return any(STACK_OR_SLOT.holds(value.type) for value in passed)


def remove_unnecessary_ops(root: ir.Operation) -> None:
    """Remove `ignore_derivatives`, stacks and slots, but not before they are differentiated."""
    pending = _to_be_differentiated(root)
    for op in walk.named(root, "enzyme.ignore_derivatives"):
        if op not in pending:
            rewrite.replace(op, list(op.operands))
    if root.name not in MODULES and _shares_stacks(root):
        return
    if pending.isdisjoint(walk.named(root, *MEMORY_OPS)):
        lower_to_stock(root, MEMORY_OPS)


def drop_unused_primals(root: ir.Operation) -> None:
    """Mark as `*noneed` each result of a request whose primal is unused."""
    callees = Callees()
    for request in walk.named(root, *CALL_FORMS, *REGION_FORMS):
        derivative = derivative_of(request)
        if request.name in REGION_FORMS:
            type_ = region_type(request)
        else:
            type_ = callee_type(callees.find(request, derivative.callee))
        activities, kept = list(derivative.ret_activity), []
        for slot, result in zip(signature(derivative, type_).results, request.results, strict=True):
            if slot.role is Role.PRIMAL and not walk.is_used(result):
                activities[slot.position] = _WITHOUT_PRIMAL[activities[slot.position]]
            else:
                kept.append(result)
        if len(kept) == len(request.results):
            continue
        attributes = walk.attributes(request)
        attributes["ret_activity"] = activity_array(activities, request.context)
        with build.before(request):
            results, regions = [result.type for result in kept], len(request.regions)
            made = build.op(request.name, list(request.operands), results, attributes, regions)
        build.move_regions(request, made)
        for old, new in zip(kept, made.results, strict=True):
            old.replace_all_uses_with(new)
        request.erase()
