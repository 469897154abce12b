"""Reverse mode for a function that has only a forward rule, by transposing that rule."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import combinations

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.flow import Marks, Node
from enzyme_mlir.autodiff import assertions
from enzyme_mlir.autodiff.algebra import Algebra
from enzyme_mlir.autodiff.prepare.inline import inline_call, move_body
from enzyme_mlir.autodiff.prepare.normalize import normalize
from enzyme_mlir.autodiff.rule_functions import caller, rule_of, transient
from enzyme_mlir.autodiff.workspace import Workspace, retarget
from enzyme_mlir.dialect import custom_rules
from enzyme_mlir.dialect.custom_rules import FORWARD, HANDLED, REVERSE
from enzyme_mlir.dialect.requests import Mode
from enzyme_mlir.errors import error_at
from enzyme_mlir.ir import buffers, build, llvm, types, walk

_NOT_LINEAR = frozenset(
    f"arith.{name}" for name in "cmpf fptosi fptoui maximumf maxnumf minimumf minnumf remf".split()
)


def linearize_calls(
    workspace: Workspace,
    root: ir.Operation,
    active: tuple[ir.Operation, ...] = (),
    keep: Sequence[ir.Operation] = (),
) -> None:
    """Replace each call that has only a forward rule by code whose adjoint is its transpose.

    `active` lists the functions whose rules `root` is part of. Those use their bodies.
    """
    symbols = workspace.symbols
    for holder in workspace.closure(root):
        for op in walk.named(holder, "func.call"):
            function = symbols[walk.text(op, "callee")]
            if op in keep or symbols.is_inactive_call(op) or not _needs(workspace, function):
                continue
            if function not in active:
                inline_call(op, _linearized(workspace, function, (*active, function)))
            elif walk.has_body(function):
                retarget(op, body := normalize(workspace, function, mode=Mode.REVERSE))
                calls = [x for f in workspace.closure(body) for x in walk.named(f, "func.call")]
                again = [x for x in calls if symbols[walk.text(x, "callee")] in active]
                linearize_calls(workspace, body, active, again)


def _needs(workspace: Workspace, function: ir.Operation) -> bool:
    """Whether the reverse rule of `function` is to be derived, and can be."""
    if FORWARD not in function.attributes or REVERSE in function.attributes:
        return False
    type_ = walk.function_type(function)
    handles = [type_.inputs[i] for i in custom_rules.float_buffers(type_.inputs)]
    return (
        walk.has_body(rule_of(workspace, function, FORWARD))
        and walk.symbol_name(function) not in HANDLED[Mode.REVERSE]
        and all(types.is_memref(x) and not types.holds_handles(x) for x in handles)
        and not custom_rules.float_buffers(type_.results)
    )


def _linearized(
    workspace: Workspace, function: ir.Operation, active: tuple[ir.Operation, ...]
) -> ir.Operation:
    """Return `x -> r + dr` where `r, dr = rule(constant x, x)`, with the sum transient.

    The rule is linear in its shadows, so their values don't matter to its adjoint.
    """
    type_ = walk.function_type(function)
    layout = custom_rules.with_shadows(type_.inputs)
    rule = caller(workspace, rule_of(workspace, function, FORWARD))
    rule = normalize(workspace, rule, mode=Mode.REVERSE)
    shadows = tuple(i for i, (_, is_shadow) in enumerate(layout) if is_shadow)
    activity = workspace.activity(rule, Marks(shadows, ()))
    aliasing, primal_calls = activity.aliasing, []
    for op in aliasing.ops:
        operands = activity.graph.nodes(op.operands)
        _require_linear(op, [x in activity.varied for x in operands], function)
        if op.name == "func.call" and activity.varied.isdisjoint(operands):
            primal_calls.append(op)
    changed: set[Node] = {*aliasing.effects(rule).writes}
    written = {layout[i][0] for i, x in enumerate(activity.graph.arguments) if x in changed}
    linearize_calls(workspace, rule, active, primal_calls)

    def body(arguments: list[ir.Value]) -> list[ir.Value]:
        results = iter(_run_linearized(rule, arguments, written))
        return [
            _graft(next(results), next(results)) if types.is_differentiable(x) else next(results)
            for x in type_.results
        ]

    workspace.has_transients = True
    with function.location:
        return workspace.define(function, "linearized", type_.inputs, body)


def _run_linearized(
    rule: ir.Operation, arguments: Sequence[ir.Value], written: set[int]
) -> list[ir.Value]:
    """Inline a forward rule. Each buffer becomes two copies, and only one carries derivatives."""
    kinds = [argument.type for argument in arguments]
    copied = custom_rules.float_buffers(kinds)
    for i, j in combinations(copied, 2):
        if written & {i, j}:
            message = f"arguments {i} and {j} overlap, so this function needs a reverse rule"
            assertions.disjoint(arguments[i], arguments[j], message)
    operands: dict[tuple[int, bool], ir.Value] = {}
    for i, is_shadow in custom_rules.with_shadows(kinds):
        value = buffers.read(arguments[i]) if i in copied else arguments[i]
        if types.is_differentiable(kinds[i]) and not is_shadow:
            value = transient(build.value("enzyme.ignore_derivatives", [value]))
        if i in copied:
            buffers.write(value, copy := buffers.allocate_as(kinds[i], build.dims(arguments[i])))
            value = copy
        operands[i, is_shadow] = value
    results = move_body(rule, list(operands.values()))
    for i in copied:
        primal, shadow = operands[i, False], operands[i, True]
        if i in written:
            buffers.write(_graft(buffers.read(primal), buffers.read(shadow)), arguments[i])
        buffers.free(primal)
        buffers.free(shadow)
    return results


def _graft(primal: ir.Value, linear: ir.Value) -> ir.Value:
    """Build a value that is `primal`, and has the derivative of `linear`."""
    if types.is_aggregate(primal.type):
        positions = range(len(types.members(primal.type)))
        members = [_graft(llvm.member(primal, i), llvm.member(linear, i)) for i in positions]
        return llvm.aggregate(members, primal.type)
    is_float = types.is_differentiable(primal.type) and not types.is_pointer(primal.type)
    return transient(Algebra().add(primal, linear)) if is_float else primal


def _require_linear(op: ir.Operation, varied: Sequence[bool], function: ir.Operation) -> None:
    if op.name in ("arith.mulf", "complex.mul", "math.fma"):
        is_linear = not (varied[0] and varied[1])
    elif op.name in ("arith.divf", "complex.div"):
        is_linear = not varied[1]
    else:
        is_linear = not any(varied) or not (
            op.name in _NOT_LINEAR or behaviour.dialect(op.name) == "math"
        )
    if not is_linear:
        name = walk.symbol_name(function)
        problem = f"cannot derive reverse mode from the forward rule of @{name}"
        raise error_at(op, f"{problem}: '{op.name}' is not linear in the shadows")
