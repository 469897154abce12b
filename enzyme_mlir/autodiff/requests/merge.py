"""Merges derivative requests that differ only in their shadows or seeds.

%a = enzyme.fwddiff @f(%x, %u)        %uv = enzyme.concat(%u, %v)
%b = enzyme.fwddiff @f(%x, %v)   =>   %ab = enzyme.fwddiff @f(%x, %uv) {width = 2}
                                      %a = enzyme.extract %ab[0] ...
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.autodiff.references import reachable
from enzyme_mlir.autodiff.requests.regions import CALL_FORMS
from enzyme_mlir.dialect.callees import FUNCTIONS, Callees, callee_type, module_of
from enzyme_mlir.dialect.constraints import NUMERIC
from enzyme_mlir.dialect.request_verifier import MAX_WIDTH
from enzyme_mlir.dialect.requests import Role, build_request, derivative_of, signature
from enzyme_mlir.ir import build, rewrite, walk

_CALLS = ("func.call", "enzyme.batch", *CALL_FORMS)


def _is_self_contained(callee: ir.Operation) -> bool:
    """Whether `callee` takes and returns only numbers, and reaches no memory but its own."""
    type_ = callee_type(callee)
    if not all(map(NUMERIC.holds, [*type_.inputs, *type_.results])):
        return False
    for symbol in reachable(module_of(callee), [callee]):
        if symbol.name == "memref.global" and "constant" in symbol.attributes:
            continue
        if symbol.name not in FUNCTIONS or not walk.has_body(symbol):
            return False
        inside = walk.nested(symbol)[1:]
        if any(op.name not in _CALLS and behaviour.access(op).opaque for op in inside):
            return False
    return True


def _in_block(op: ir.Operation | None, block: ir.Block) -> ir.Operation | None:
    """Return the op of `block` that is or holds `op`."""
    around = () if op is None else (op, *walk.ancestors(op))
    return next((x for x in around if x.parent is not None and x.block == block), None)


class _Group:
    """Requests of one block that one op can replace, standing just after `ready`."""

    def __init__(self, first: ir.Operation) -> None:
        self.requests = [first]
        self.ready = first

    def admit(self, request: ir.Operation) -> bool:
        """Add a later request, unless it needs a value that comes after a use of an earlier one."""
        block, ready = request.block, self.ready
        for operand in request.operands:
            source = _in_block(walk.definer(operand), block)
            if source is not None and ready.is_before_in_block(source):
                ready = source
        for result in (result for member in self.requests for result in member.results):
            for user in walk.users(result):
                local = _in_block(user, block)
                if local is not None and (local == request or not ready.is_before_in_block(local)):
                    return False
        self.requests.append(request)
        self.ready = ready
        return True


def _merge(group: _Group, type_: ir.FunctionType) -> None:
    requests = group.requests
    derivative = replace(derivative_of(requests[0]), width=len(requests))
    slots = signature(derivative, type_)
    with build.after(group.ready), requests[0].location:
        operands = [
            requests[0].operands[position]
            if slot.role is Role.PRIMAL
            else build.value("enzyme.concat", [r.operands[position] for r in requests], slot.type)
            for position, slot in enumerate(slots.operands)
        ]
        wide = build_request(derivative, [slot.type for slot in slots.results], operands)
        lanes = [
            [
                new
                if slot.role is Role.PRIMAL
                else build.value("enzyme.extract", [new], old.type, {"index": build.i64(lane)})
                for slot, old, new in zip(slots.results, request.results, wide.results, strict=True)
            ]
            for lane, request in enumerate(requests)
        ]
    for request, values in zip(requests, lanes, strict=True):
        rewrite.replace(request, values)


def _merge_all(requests: list[ir.Operation], type_: ir.FunctionType) -> None:
    while requests:
        group, rest = _Group(requests[0]), []
        for request in requests[1:]:
            if len(group.requests) == MAX_WIDTH or not group.admit(request):
                rest.append(request)
        if len(group.requests) > 1:
            _merge(group, type_)
        requests = rest


def merge_requests(root: ir.Operation) -> None:
    """Merge the width-1 requests of each block that have the same callee and primals."""
    callees = Callees()
    alike: dict[Hashable, list[ir.Operation]] = {}
    for request in walk.named(root, *CALL_FORMS):
        derivative = derivative_of(request)
        if derivative.width == 1:
            type_ = callee_type(callees.find(request, derivative.callee))
            pairs = zip(signature(derivative, type_).operands, request.operands, strict=True)
            primals = tuple(operand for slot, operand in pairs if slot.role is Role.PRIMAL)
            alike.setdefault((request.block, derivative, primals), []).append(request)
    for requests in alike.values():
        callee = callees.find(requests[0], derivative_of(requests[0]).callee)
        if len(requests) > 1 and _is_self_contained(callee):
            _merge_all(requests, callee_type(callee))
