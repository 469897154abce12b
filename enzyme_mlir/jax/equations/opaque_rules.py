"""The rules of an opaque call: each asks JAX for its own, and puts that in the module.

A driver gets here only if a derivative or lanes reach the call, and knows through which operands.
What JAX gives is lowered as the function was, so the next transform finds rules too.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from mlir import ir

from enzyme_mlir.analysis.calls import post_order
from enzyme_mlir.autodiff import rule_functions
from enzyme_mlir.autodiff.batch.batch_mode import Batch
from enzyme_mlir.autodiff.forward import Forward
from enzyme_mlir.autodiff.reverse.reverse_mode import Reverse
from enzyme_mlir.autodiff.rules.stablehlo.custom_calls import TARGETS, Target
from enzyme_mlir.autodiff.specialize import guard_rule
from enzyme_mlir.autodiff.workspace import Workspace
from enzyme_mlir.dialect.marks import VARYING
from enzyme_mlir.ir import build, hlo, rewrite, types, walk
from enzyme_mlir.jax.code import custom_calls, numbers_of, set_numbers
from enzyme_mlir.jax.devices.placing import spans_devices
from enzyme_mlir.jax.equations import opaque, rules
from enzyme_mlir.jax.equations.call_table import Reply, current, load
from enzyme_mlir.jax.jaxprs.tracing import Positions


def _forward(f: Forward, op: ir.Operation) -> None:
    operands, count = list(op.operands), len(op.results)
    shadows = {i: x for i, x in enumerate(map(f.shadow, operands)) if x is not None}
    if not shadows:
        _vary(op, ())
        return
    guarded = tuple(i for i in shadows if f.discards.level(operands[i]).needs_guard)
    what = "take a forward derivative of"
    reply = current.get().ask(op, what, rules.forward, tuple(shadows), guarded)
    rule = load(f.workspace, *reply.rules)
    positions = [at for at, i in enumerate(shadows, len(operands)) if i in guarded]
    _guard(f.workspace, rule, positions, repairs=False)
    found = rule_functions.call(rule, [*operands, *shadows.values()])
    for position, shadow in zip(reply.positions, found[count:], strict=True):
        f.set_shadow(op.results[position], shadow)
    f.replace_primal(op, found[:count])


def _reverse(r: Reverse, op: ir.Operation) -> None:
    operands, count = list(op.operands), len(op.results)
    level = r.level_of_seeds(op)
    given = {i: x for i, x in enumerate(map(r.take, op.results)) if x is not None}
    seeds = {i: x for i, x in given.items() if hlo.number_in(x) != 0}
    varied = tuple(i for i in _floats(op) if r.is_active(operands[i]))
    if not given or not varied:
        return
    what = "take a reverse derivative of"
    reply = current.get().ask(op, what, rules.reverse, varied, tuple(seeds), level)
    augmented, backward = (load(r.workspace, rule) for rule in reply.rules)
    with r.augmented():
        found = _augment(augmented, operands)
    r.replace_primal(op, found[:count])
    if level.needs_guard:
        first = len(found) - count
        _guard(r.workspace, backward, range(first, first + len(seeds)), level.needs_repair)
    gradients = rule_functions.call(backward, [*found[count:], *seeds.values()])
    r.add_all([operands[i] for i in reply.positions], gradients)
    if rules.has_backward_rule(current.get()[op].equation):
        _pass_zero(r, op.block, [operands[i] for i in varied if i not in reply.positions])


def _pass_zero(r: Reverse, block: ir.Block, values: Sequence[ir.Value]) -> None:
    """A backward rule gave `values` no cotangent. JAX still calls the rules that they come from.

    Flax's FP8 layers rest on that: such a rule returns their new scale as a gradient.
    """
    table, ruled = current.get(), []

    def sources(value: ir.Value) -> list[ir.Value]:
        if (op := walk.definer(value)) is None or op.block != block:
            return []
        if op in custom_calls(op) and rules.has_backward_rule(table[op].equation):
            ruled.append(value)
            return []
        return list(filter(r.is_active, walk.inputs(op)))

    post_order(values, sources)
    for value in ruled:
        if not r.is_pending(value):
            r.add(value, hlo.constant(0, value.type))


def _guard(
    workspace: Workspace, rule: ir.Operation, derivatives: Iterable[int], repairs: bool
) -> None:
    calls = (op for function in workspace.closure(rule) for op in custom_calls(function))
    exempt = {op for op in calls if spans_devices(current.get()[op].equation)}
    guard_rule(workspace, rule, derivatives, repairs, exempt)


def _augment(rule: ir.Operation, operands: Sequence[ir.Value]) -> list[ir.Value]:
    """Show the planner what it can: straight-line code, or the operands that are passed through."""
    entry = walk.body(rule)
    if not walk.prefixed(rule, "scf.", "func.call"):
        return rewrite.clone_block(entry, operands)
    passed = dict(zip(entry.arguments, operands, strict=True))
    pairs = zip(walk.terminator(entry).operands, rule_functions.call(rule, operands), strict=True)
    return [passed.setdefault(inside, outside) for inside, outside in pairs]


def _floats(op: ir.Operation) -> list[int]:
    return [i for i, x in enumerate(op.operands) if types.is_differentiable(x.type)]


def _vary(op: ir.Operation, positions: Sequence[int]) -> None:
    """Note the operands that vary after the number of the call."""
    set_numbers(op, numbers_of(op)[0], *(i for i in _floats(op) if i in positions))


def _varying(op: ir.Operation, positions: Sequence[int]) -> Positions:
    varied = tuple(i for i in _floats(op) if i in positions)
    return current.get().ask(op, "differentiate", rules.varying, varied).positions


def use_primal_rules(workspace: Workspace, root: ir.Operation) -> None:
    """Where an operand varies and no derivative was needed, it is still the rule that computes."""
    for op in (op for function in workspace.closure(root) for op in custom_calls(function)):
        number, *varied = numbers_of(op)
        set_numbers(op, number)
        rewrite.discard(op, VARYING)
        if varied:
            for rule in current.get().ask(op, "differentiate", rules.primal, tuple(varied)).rules:
                function = load(workspace, rule)
                with build.before(op):
                    rewrite.replace(op, list(build.call(function, list(op.operands)).results))


def _rule_calls(op: ir.Operation) -> list[int]:
    """Return the numbers of the calls in the rule, if any, that computes the results of `op`."""
    varied = tuple(numbers_of(op)[1:])
    found = current.get().ask(op, "differentiate", rules.primal, varied).rules if varied else ()
    return [number for rule in found for number in rule.calls]


def _acts(op: ir.Operation) -> bool:
    return hlo.has_effects(op) or any(current.get().calls[i].acts for i in _rule_calls(op))


def _can_silence(op: ir.Operation) -> bool:
    return all(map(current.get().silenced, [numbers_of(op)[0], *_rule_calls(op)]))


def _silence(op: ir.Operation) -> None:
    number, *varied = numbers_of(op)
    set_numbers(op, *current.get().silenced(number), *varied)


def _batched(op: ir.Operation, mapped: Sequence[int]) -> Reply:
    return current.get().ask(op, "batch", rules.batched, current.get().axis, tuple(mapped))


def _batch(b: Batch, op: ir.Operation) -> None:
    operands = list(op.operands)
    reply = _batched(op, [i for i, x in enumerate(operands) if b.has_lanes(x)])
    if not reply.rules:
        b.lane_by_lane(op)
        return
    values = rewrite.clone_block(walk.body(load(b.mode.workspace, *reply.rules)), operands)
    # A rule may give one array another meaning, as that of `all_gather` does.
    values = [hlo.make("reshape", [x]) for x in values]
    for position, result in enumerate(op.results):
        if b.has_lanes(result) and position not in reply.positions:
            values[position] = b.widen(values[position])
    b.replace(op, values)


TARGETS[opaque.TARGET] = Target(
    _forward,
    _reverse,
    _batch,
    lanes=lambda op, _, mapped: _batched(op, mapped).positions,
    is_collective=lambda _: rules.is_named(current.get().axis),
    may_idle=lambda op: not current.get()[op].does_io,
    has_own_primal=lambda op: current.get()[op].has_own_primal,
    vary=_vary,
    varying=_varying,
    acts=_acts,
    can_silence=_can_silence,
    silence=_silence,
)
