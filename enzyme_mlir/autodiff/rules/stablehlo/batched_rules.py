"""Batches a function with custom rules whole, rules and all, since XLA's loops are slow."""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.autodiff.batch.batch_mode import Batch
from enzyme_mlir.autodiff.prepare.inline import inline_call
from enzyme_mlir.autodiff.references import reachable
from enzyme_mlir.autodiff.rule_functions import rule_of
from enzyme_mlir.autodiff.workspace import Workspace, retarget
from enzyme_mlir.dialect.custom_rules import ATTRIBUTES
from enzyme_mlir.ir import build, hlo, rewrite, types, walk


def batch_call(b: Batch, call: ir.Operation) -> bool:
    """Batch `call` if it is of a StableHLO function with rules. Return whether it is."""
    workspace = b.mode.workspace
    function = workspace.symbols.ruled_callee(call)
    if function is None or not all(
        types.is_tensor(x.type) for x in [*call.operands, *call.results]
    ):
        return False
    key = (function, b.size)
    if key not in workspace.batched_rules:
        used = [x for x in reachable(workspace.symbols.module, [function]) if x.name == "func.func"]
        is_plain = all(map(walk.has_body, used)) and any(
            x in function.attributes for x in ATTRIBUTES
        )
        if not is_plain or not any(map(hlo.holds_hlo, used)):
            return False
        _define(workspace, function, b.size)
    b.widen_operands(call, range(len(call.operands)))
    retarget(call, workspace.batched_rules[key])
    b.retype(call.results)
    return True


def _request(workspace: Workspace, function: ir.Operation, size: int) -> ir.Operation:
    """Return a function that asks for a batch of `function` in all its operands and results."""
    type_ = walk.function_type(function)
    inputs, results = (
        [types.with_lanes(x, [size]) for x in y] for y in (type_.inputs, type_.results)
    )
    outer = workspace.function(function, "batched", inputs, results)
    callee = ir.FlatSymbolRefAttr.get(walk.symbol_name(function))
    with ir.InsertionPoint(walk.body(outer)):
        attributes = {"fn": callee, "batch_shape": build.i64s([size])}
        request = build.op("enzyme.batch", list(walk.body(outer).arguments), results, attributes)
        build.op("func.return", list(request.results))
    return outer


def _define(workspace: Workspace, function: ir.Operation, size: int) -> None:
    """All is declared before any of it is expanded, because a rule may call its own function."""
    body = workspace.copy(function, "body")
    rewrite.discard(body, *ATTRIBUTES, "no_inline")
    batched = workspace.batched_rules[function, size] = _request(workspace, body, size)
    names = [name for name in ATTRIBUTES if name in function.attributes]
    rules = [_request(workspace, rule_of(workspace, function, name), size) for name in names]
    for name, rule in zip(names, rules, strict=True):
        batched.attributes[name] = ir.FlatSymbolRefAttr.get(walk.symbol_name(rule))
    batched.attributes["no_inline"] = ir.UnitAttr.get()
    for outer in (batched, *rules):
        expanded, request = workspace.normalize(outer), walk.ops(walk.body(outer))[0]
        with build.before(request):
            call = build.call(expanded, list(request.operands))
        rewrite.replace(request, list(call.results))
        inline_call(call, expanded)
        workspace.keep(outer)
