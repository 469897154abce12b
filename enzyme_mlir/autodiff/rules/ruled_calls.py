"""Calls of functions that name their own rules. The func.call rules hand these over."""

from __future__ import annotations

from contextlib import ExitStack

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.autodiff.differentiator import Differentiator
from enzyme_mlir.autodiff.forward import Forward
from enzyme_mlir.autodiff.interface import Saved
from enzyme_mlir.autodiff.promote import add_through_copy
from enzyme_mlir.autodiff.reverse.reverse_mode import Reverse
from enzyme_mlir.autodiff.rule_functions import call, fit_rule, rule_of
from enzyme_mlir.autodiff.specialize import Pattern
from enzyme_mlir.dialect.custom_rules import (
    AUGMENTED,
    FORWARD,
    READONLY,
    REVERSE,
    float_buffers,
    float_values,
    with_shadows,
)
from enzyme_mlir.ir import buffers, floats, types, walk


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
        raise f.refusal(
            op, f"cannot differentiate this call: {name} has no body and no forward rule"
        )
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
    returned, outside = (
        list(walk.terminator(entry).operands),
        dict(zip(entry.arguments, given, strict=True)),
    )
    saved = [outside.setdefault(x, y) for x, y in zip(returned, made, strict=True)][count:]
    passed = r.workspace.aliasing.summaries[fitted.function].memories
    fresh = [x for x in passed if x.allocated and not (x.arguments or x.foreign)]
    return saved, [made[x.results[0]] for x in fresh if min(x.results) >= count]
