"""The rules of an opaque equation: each asks JAX for its own, and puts that in the module.

A driver gets here only if a derivative or lanes reach the equation, and knows through which
operands. What JAX gives is lowered as the function was, so the next transform finds rules too.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from mlir import ir

from enzyme_mlir.analysis.flow import Marks
from enzyme_mlir.analysis.lanes import Lanes
from enzyme_mlir.autodiff import rule_functions
from enzyme_mlir.autodiff.algebra import zero_like
from enzyme_mlir.autodiff.batch.batch_mode import Batch
from enzyme_mlir.autodiff.forward import Forward
from enzyme_mlir.autodiff.prepare.normalize import normalize
from enzyme_mlir.autodiff.references import rename
from enzyme_mlir.autodiff.reverse.reverse_mode import Reverse
from enzyme_mlir.autodiff.rules.stablehlo import custom_calls
from enzyme_mlir.autodiff.specialize import guard_rule
from enzyme_mlir.autodiff.workspace import Workspace
from enzyme_mlir.caching import cached_property
from enzyme_mlir.errors import Error
from enzyme_mlir.ir import rewrite, walk
from enzyme_mlir.jax import lowering, opaque, rules, tracing
from enzyme_mlir.jax.primitives import name_in_jax, nested
from enzyme_mlir.jax.rules import Adjoint, Batched, Positions
from enzyme_mlir.jax.traced_problem import Problem
from enzyme_mlir.jax.tracing import Traced, conjugate, inexact_positions, is_inexact, traced


class _Call:
    """One custom call that a transform has reached."""

    def __init__(self, workspace: Workspace, op: ir.Operation) -> None:
        self.workspace, self.op = workspace, op
        self.table = opaque.current.get()
        entry = self.table[op]
        self.equation, self.in_batch = entry.equation, entry.in_batch
        self.unvaried = replace(entry, variations=entry.variations[:-1])
        """What a derivative that has reached it starts from."""

    @cached_property
    def function(self) -> Traced:
        return self.unvaried.function()

    def refusal(self, what: str, reason: str) -> Error:
        message = f"cannot {what} '{tracing.title(self.equation)}': {reason}"
        return Error(message, tracing.users_position(self.equation, self.op.location))

    @contextmanager
    def running_rules(self, what: str) -> Iterator[None]:
        """A rule is anyone's code, and may raise anything."""
        try:
            yield
        except Error:
            raise
        except Exception as error:
            reason = ": ".join([type(error).__name__, *str(error).strip().splitlines()[:1]])
            raise self.refusal(what, reason) from error

    def require_arguments(self, varied: Positions) -> None:
        """JAX would drop the derivative in what a function with a custom rule closes over."""
        is_custom = name_in_jax(self.equation.primitive) in ("custom_jvp_call", "custom_vjp_call")
        if is_custom and varied[0] < self.equation.params["num_consts"]:
            reason = "its rule does not cover a value that it closes over; pass that as an argument"
            raise self.refusal("differentiate", reason)

    def load(self, function: Traced) -> ir.Operation:
        """Return `function` as a normalized function of the workspace."""
        target = self.workspace.symbols.module
        module = lowering.as_module(self.table.ctx, function, self.in_batch, target.context)
        functions = walk.ops(module.body)
        prefix = f"rule{next(self.table.numbers)}"
        for each in functions:
            rename(each, f"{prefix}_{walk.symbol_name(each)}")
        with ir.InsertionPoint(walk.body(target)):
            for each in functions:
                self.workspace.adopt(each.clone().operation, walk.symbol_name(each))
        return normalize(self.workspace, self.workspace.symbols[f"{prefix}_main"])


def _has_own_primal(op: ir.Operation) -> bool:
    equation = opaque.current.get()[op].equation
    return any(map(rules.has_own_primal, [equation, *nested(equation)]))


def _vary(op: ir.Operation, positions: Positions) -> None:
    table = opaque.current.get()
    entry = table[op]
    varied = [i for i in positions if is_inexact(entry.equation.invars[i].aval)]
    table[op] = replace(entry, variations=(*entry.variations, varied))


def _forward(f: Forward, op: ir.Operation) -> None:
    call, operands, count = _Call(f.workspace, op), list(op.operands), len(op.results)
    shadows = {i: x for i, x in enumerate(map(f.shadow, operands)) if x is not None}
    if not shadows:
        call.table[op] = call.unvaried
        return
    call.require_arguments(list(shadows))
    with call.running_rules("take a forward derivative of"):
        tangent = rules.forward(call.function, list(shadows))
    rule = call.load(tangent.function)
    levels = enumerate((f.discards.level(operands[i]) for i in shadows), len(operands))
    guard_rule(f.workspace, rule, [position for position, level in levels if level.needs_guard])
    found = rule_functions.call(rule, [*operands, *shadows.values()])
    for position, shadow in zip(tangent.varied, found[count:], strict=True):
        f.set_shadow(op.results[position], shadow)
    if f.mode.is_wide:
        # An opaque equation that gives both a result and its tangent would give both lanes.
        lanes = _lanes_of_tangents(call, rule)
        if not lanes.values.isdisjoint(list(walk.terminator(walk.body(rule)).operands)[:count]):
            found = rule_functions.call(rule, [*operands, *map(zero_like, shadows.values())])
    f.replace_primal(op, found[:count])


def _lanes_of_tangents(call: _Call, rule: ir.Operation) -> Lanes:
    tangents = range(len(call.op.operands), len(walk.body(rule).arguments))
    return call.workspace.lanes(rule, Marks(tuple(tangents), ()))


def _reverse(r: Reverse, op: ir.Operation) -> None:
    call, operands, count = _Call(r.workspace, op), list(op.operands), len(op.results)
    is_guarded = r.level_of_seeds(op).needs_guard
    seeds = {i: x for i, x in enumerate(map(r.take, op.results)) if x is not None}
    varied = [i for i in inexact_positions(call.function.inputs) if r.is_active(operands[i])]
    if not seeds or not varied:
        return
    call.require_arguments(varied)
    with call.running_rules("take a reverse derivative of"):
        adjoint = _adjoint(call, varied, list(seeds))
    augmented, backward = call.load(adjoint.augmented), call.load(adjoint.backward)
    with r.augmented():
        found = _augment(augmented, operands)
    r.replace_primal(op, found[:count])
    if is_guarded:
        guard_rule(
            r.workspace, backward, range(len(found) - count, len(found) - count + len(seeds))
        )
    gradients = rule_functions.call(backward, [*found[count:], *seeds.values()])
    r.add_all([operands[i] for i in adjoint.reached], gradients)


def _augment(rule: ir.Operation, operands: Sequence[ir.Value]) -> list[ir.Value]:
    """Show the planner what it can: straight-line code, or the operands that are passed through."""
    entry = walk.body(rule)
    if not walk.prefixed(rule, "scf.", "func.call"):
        return rewrite.clone_block(entry, operands)
    passed = dict(zip(entry.arguments, operands, strict=True))
    pairs = zip(walk.terminator(entry).operands, rule_functions.call(rule, operands), strict=True)
    return [passed.setdefault(inside, outside) for inside, outside in pairs]


def _adjoint(call: _Call, varied: Positions, seeded: Positions) -> Adjoint:
    """JAX cannot reverse a `while_loop` or one of our requests. Then our reverse mode does."""
    function = call.function
    try:
        return rules.reverse(function, varied, seeded)
    except (NotImplementedError, ValueError):
        if name_in_jax(call.equation.primitive) in ("cond", "scan", "while"):
            call.in_batch = False
            return _our_adjoint(function, function, varied, seeded)
        tangent = rules.forward(function, varied)
        if not rules.holds(tangent.function, _only_we_reverse):
            raise
        call.in_batch = False
        if _lanes_of_tangents(call, call.load(tangent.function)).divergent:
            raise
    count = len(function.inputs)

    def results(*operands: Any) -> Sequence[Any]:
        zeros = [jnp.zeros_like(operands[i]) for i in varied]
        return tangent.function.call(*operands, *zeros)[: len(function.outputs)]

    linear = rules.linear_part(function, tangent)
    primal = traced(results, function.inputs)
    return _our_adjoint(primal, linear, range(count, count + len(varied)), seeded)._replace(
        reached=varied
    )


def _only_we_reverse(equation: Any) -> bool:
    return equation.primitive is lowering.request_p or name_in_jax(equation.primitive) == "while"


def _our_adjoint(primal: Traced, source: Traced, varied: Positions, seeded: Positions) -> Adjoint:
    """Save the operands, and differentiate `source`. Any further operands of that are zero."""
    count = len(primal.inputs)

    def backward(*given: Any) -> list[Any]:
        operands = [*given[:count], *(jnp.zeros(x.shape, x.dtype) for x in source.inputs[count:])]
        restriction, point = rules.restricted(source, operands, varied, seeded)
        problem = Problem(lambda floats: restriction(*floats)[0], point, has_aux=False)
        return list(map(conjugate, problem.reverse(list(map(conjugate, given[count:])))[1]))

    return Adjoint(
        traced(lambda *operands: [*primal.call(*operands), *operands], primal.inputs),
        traced(backward, [*primal.inputs, *(primal.outputs[i] for i in seeded)]),
        varied,
    )


def _batched(op: ir.Operation, size: int, mapped: Positions) -> Batched | Exception:
    """Return what the batching rule gives or raises. An op that runs lane by lane needs none."""
    table = opaque.current.get()
    key = (walk.text(op, "backend_config"), size, *mapped)
    if key not in table.batches:
        try:
            table.batches[key] = rules.batched(table[op].function(), mapped, size)
        except Exception as error:
            table.batches[key] = error
    return table.batches[key]


def _lanes(op: ir.Operation, size: int, mapped: Positions) -> Positions:
    found = _batched(op, size, mapped)
    return found.mapped if isinstance(found, Batched) else range(len(op.results))


def _batch(b: Batch, op: ir.Operation) -> None:
    call, operands = _Call(b.mode.workspace, op), list(op.operands)
    found = _batched(op, b.size, [i for i, x in enumerate(operands) if b.has_lanes(x)])
    if isinstance(found, Batched):
        values = rewrite.clone_block(walk.body(call.load(found.function)), operands)
        for position, result in enumerate(op.results):
            if b.has_lanes(result) and position not in found.mapped:
                values[position] = b.widen(values[position])
        b.replace(op, values)
    elif isinstance(found, NotImplementedError) or not call.in_batch:
        # A loop stands in for a missing rule. The lanes of a Jacobian are ours, and need no rule.
        b.lane_by_lane(op)
    else:
        with call.running_rules("batch"):
            raise found


custom_calls.TARGETS[opaque.TARGET] = custom_calls.Target(
    _forward, _reverse, _batch, _lanes, _has_own_primal, _vary
)
