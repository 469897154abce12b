"""Calls of functions that name their own rules. The func.call rules hand these over."""

from __future__ import annotations

from contextlib import ExitStack

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.autodiff.batch.batch_mode import Batch
from enzyme_mlir.autodiff.differentiator import Differentiator
from enzyme_mlir.autodiff.forward import Forward
from enzyme_mlir.autodiff.interface import Saved
from enzyme_mlir.autodiff.prepare.inline import inline_call
from enzyme_mlir.autodiff.prepare.normalize import normalize
from enzyme_mlir.autodiff.promote import add_through_copy
from enzyme_mlir.autodiff.references import reachable
from enzyme_mlir.autodiff.reverse.reverse_mode import Reverse
from enzyme_mlir.autodiff.rule_functions import call, rule_of
from enzyme_mlir.autodiff.specialize import Pattern, fit_rule
from enzyme_mlir.autodiff.workspace import Workspace, retarget
from enzyme_mlir.dialect.custom_rules import (
    ATTRIBUTES,
    AUGMENTED,
    FORWARD,
    READONLY,
    REVERSE,
    float_buffers,
    float_values,
    with_shadows,
)
from enzyme_mlir.ir import buffers, build, floats, hlo, rewrite, types, walk


def _written(driver: Differentiator, op: ir.Operation) -> list[int]:
    """Return the positions of the buffers that a call may change."""
    effects, operands = driver.aliasing.own_effects(op), enumerate(op.operands)
    changed = effects.writes | effects.frees
    return [
        i for i, x in operands if types.is_handle(x.type) and driver.aliasing.memory(x) in changed
    ]


def forward(f: Forward, op: ir.Operation, function: ir.Operation) -> None:
    name = op.attributes["callee"]
    if FORWARD not in function.attributes:
        problem = f"{name} has no body and no forward rule"
        raise f.refusal(op, f"cannot differentiate this call: {problem}")
    operands, results = list(op.operands), list(op.results)
    rule, written = rule_of(f.workspace, function, FORWARD), _written(f, op)
    takes, returns = (with_shadows([x.type for x in side]) for side in (operands, results))
    # The lanes of an external rule cannot share one primal, so the function computes that itself.
    keeps_primal = f.mode.is_wide and not walk.has_body(rule)
    if keeps_primal and (written or float_buffers(op.results.types)):
        problem = f"the forward rule of {name} has no body and writes primal memory"
        hint = f"mark the buffers that {name} only reads {READONLY}"
        raise f.refusal(op, f"{problem}, so only width 1 works here ({hint})")
    zeros = [k for k, (i, shadow) in enumerate(takes) if shadow and f.shadow(operands[i]) is None]
    wanted = [
        k
        for k, (i, shadow) in enumerate(returns)
        if (f.is_active(results[i]) if shadow else not keeps_primal)
    ]
    unwritten = [k for k, (i, _) in enumerate(takes) if i not in written]
    levels = [f.discards.level(op if types.is_handle(x.type) else x) for x in operands]
    guarded = [k for k, (i, shadow) in enumerate(takes) if shadow and levels[i].needs_guard]
    pattern = Pattern(tuple(zeros), (), tuple(wanted), tuple(guarded))
    fitted = f.workspace.once(fit_rule, rule, pattern, tuple(unwritten))
    primals = [operands[i] for i, _ in takes]
    given = fitted.operands(lambda k: f.dense(primals[k]) if takes[k][1] else primals[k], primals)
    found = dict(zip((returns[k] for k in wanted), call(fitted.function, given), strict=True))
    for i, result in enumerate(results):
        f.set_shadow(result, found.get((i, True)))
    if not keeps_primal:
        f.replace_primal(op, [found[i, False] for i in range(len(results))])


def reverse(r: Reverse, op: ir.Operation, function: ir.Operation) -> None:
    operands, results = list(op.operands), list(op.results)
    _require_pair(r, op, function)
    kinds, written = [x.type for x in operands], _written(r, op)
    shadowed = [operands[i] for i in float_buffers(kinds)]
    seeded = [results[i] for i in float_values(op.results.types)]
    is_guarded, seeds = r.level_of_seeds(op).needs_guard, [r.take(result) for result in seeded]
    if not any(r.is_active(operands[i]) for i in written) and all(x is None for x in seeds):
        return
    saved, owned = _run_augmented(r, op, rule_of(r.workspace, function, AUGMENTED), written)

    first, passed = len(saved), [*map(r.is_active, shadowed), *(x is not None for x in seeds)]
    zeros = [first + k for k, is_passed in enumerate(passed) if not is_passed]
    inputs = [first + k for k, i in enumerate(float_buffers(kinds)) if i not in written]
    valued = [operands[i] for i in float_values(kinds)]
    wanted = [k for k, operand in enumerate(valued) if r.is_active(operand)]
    guarded = [
        k for k in range(first, first + len(passed)) if is_guarded and k not in inputs + zeros
    ]
    sinks = [k for k in zeros if k in inputs]
    pattern = Pattern(tuple(zeros), tuple(sinks), tuple(wanted), tuple(guarded))
    rule = rule_of(r.workspace, function, REVERSE)
    fitted = r.workspace.once(fit_rule, rule, pattern, tuple(range(first)))
    kept: dict[int, Saved] = {
        k: r.save(saved[k]) for k, axis in fitted.inputs if k < first and axis is None
    }

    def argument(k: int) -> ir.Value:
        if k < first:
            return r.restore(kept[k])
        if k < first + len(shadowed):
            shadow = r.shadow(shadowed[k - first])
            is_summed = k in inputs and _is_rounded_by(r, fitted.function, shadow)
            return copies.enter_context(add_through_copy(shadow)) if is_summed else shadow
        seed = seeds[k - first - len(shadowed)]
        assert seed is not None
        return seed

    with ExitStack() as copies:
        given = fitted.operands(argument, [*saved, *shadowed, *seeded])
        r.add_all([valued[k] for k in wanted], call(fitted.function, given))
    with r.augmented():
        for buffer in owned:
            buffers.free(buffer)


def _is_rounded_by(r: Reverse, rule: ir.Operation, shadow: ir.Value) -> bool:
    """Whether a 16-bit shadow may reach code that keeps its types when the rest is promoted."""
    if not types.is_memref(shadow.type) or not floats.is_half(types.element_or_self(shadow.type)):
        return False
    calls = (x for f in r.workspace.closure(rule) for x in walk.named(f, *behaviour.CALLS))
    return not walk.has_body(rule) or any(
        behaviour.handles(x.operands) and r.workspace.symbols.callee(x) is None for x in calls
    )


def refuse_returned_buffers(driver: Differentiator, op: ir.Operation) -> None:
    """A reverse rule has no way to make or take the shadow of a result."""
    if any(driver.is_active(op.results[i]) for i in float_buffers(op.results.types)):
        problem = f"{op.attributes['callee']} has a rule and returns an active buffer; pass it in"
        raise driver.refusal(op, f"cannot differentiate this call in reverse mode: {problem}")


def _require_pair(r: Reverse, op: ir.Operation, function: ir.Operation) -> None:
    name = op.attributes["callee"]
    refuse_returned_buffers(r, op)
    if REVERSE in function.attributes:
        if not any(r.is_active(x) and r.is_atomic(x) for x in behaviour.handles(op.operands)):
            return
        problem = f"the reverse rule of {name} does not know of atomic_add"
    elif FORWARD in function.attributes:
        problem = f"{name} has no reverse rule, and none can be derived from its forward rule"
    else:
        problem = f"{name} has no body and no reverse rule"
    raise r.refusal(op, f"cannot differentiate this call: {problem}")


def _run_augmented(
    r: Reverse, op: ir.Operation, rule: ir.Operation, written: list[int]
) -> tuple[list[ir.Value], list[ir.Value]]:
    """Run `rule` in place of `op`. Return what it saves, and the buffers among those to free."""
    operands, count = list(op.operands), len(op.results)
    everything = tuple(range(len(walk.function_type(rule).results)))
    unwritten = [i for i in range(len(operands)) if i not in written]
    fitted = r.workspace.once(fit_rule, rule, Pattern((), (), everything), tuple(unwritten))
    with r.augmented():
        given = fitted.operands(operands.__getitem__, operands)
        made = call(fitted.function, given)
    r.replace_primal(op, made[:count])
    # What is only passed through is the caller's own value, which may need no saving at all.
    entry = walk.body(fitted.function)
    returned = list(walk.terminator(entry).operands)
    outside = dict(zip(entry.arguments, given, strict=True))
    saved = [outside.setdefault(x, y) for x, y in zip(returned, made, strict=True)][count:]
    passed = r.workspace.aliasing.summaries[fitted.function].memories
    fresh = [x for x in passed if x.allocated and not (x.arguments or x.foreign)]
    return saved, [made[x.results[0]] for x in fresh if min(x.results) >= count]


def batch(b: Batch, op: ir.Operation, function: ir.Operation) -> None:
    """Batch a StableHLO function whole, rules and all, since XLA's loops are slow."""
    workspace, key = b.mode.workspace, (function, b.size)
    if key not in workspace.batched_rules and _is_for_xla(workspace, function):
        _define(workspace, function, b.size)
    if key not in workspace.batched_rules:
        b.lane_by_lane(op)
        return
    b.widen_operands(op, range(len(op.operands)))
    retarget(op, workspace.batched_rules[key])
    b.retype(op.results)


def _is_for_xla(workspace: Workspace, function: ir.Operation) -> bool:
    type_, is_ruled = (
        walk.function_type(function),
        any(x in function.attributes for x in ATTRIBUTES),
    )
    if not is_ruled or not all(map(types.is_tensor, [*type_.inputs, *type_.results])):
        return False
    used = [x for x in reachable(workspace.symbols.module, [function]) if x.name == "func.func"]
    return all(map(walk.has_body, used)) and any(map(hlo.holds_hlo, used))


def _request(workspace: Workspace, function: ir.Operation, size: int) -> ir.Operation:
    """Return a function that asks for a batch of `function` in all its operands and results."""
    type_ = walk.function_type(function)
    inputs = [types.with_lanes(x, [size]) for x in type_.inputs]
    results = [types.with_lanes(x, [size]) for x in type_.results]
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
        expanded, request = normalize(workspace, outer), walk.ops(walk.body(outer))[0]
        with build.before(request):
            made = build.call(expanded, list(request.operands))
        rewrite.replace(request, list(made.results))
        inline_call(made, expanded)
        workspace.keep(outer)
