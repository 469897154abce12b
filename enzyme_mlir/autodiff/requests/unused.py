"""Lets a request stop returning the primal results that nothing uses."""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.autodiff.requests.regions import CALL_FORMS, REGION_FORMS
from enzyme_mlir.dialect.attributes import activity_array
from enzyme_mlir.dialect.callees import Callees, callee_type
from enzyme_mlir.dialect.requests import Activity, Role, derivative_of, signature
from enzyme_mlir.dialect.verifier import region_type
from enzyme_mlir.ir import build, walk

_WITHOUT_PRIMAL = {
    Activity.CONST: Activity.CONSTNONEED,
    Activity.DUP: Activity.DUPNONEED,
    Activity.ACTIVE: Activity.ACTIVENONEED,
}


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
