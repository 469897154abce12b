"""`stablehlo.custom_call`, whose rules are those of its target."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import NamedTuple

from mlir import ir

from enzyme_mlir.analysis import flow
from enzyme_mlir.analysis.flow import Node, positions
from enzyme_mlir.autodiff import registry
from enzyme_mlir.autodiff.batch.batch_mode import Batch
from enzyme_mlir.autodiff.differentiator import Differentiator
from enzyme_mlir.autodiff.forward import Forward
from enzyme_mlir.autodiff.reverse.reverse_mode import Reverse
from enzyme_mlir.autodiff.rules.linear import add_transposes
from enzyme_mlir.autodiff.rules.stablehlo.movement import same_again
from enzyme_mlir.autodiff.stablehlo import lane_max
from enzyme_mlir.autodiff.workspace import Variants, Workspace, retarget
from enzyme_mlir.dialect.marks import VARYING
from enzyme_mlir.ir import build, hlo, types, walk


def _refuse(driver: Differentiator, op: ir.Operation) -> None:
    name = walk.text(op, "call_target_name")
    raise driver.refusal(op, f"no {driver.direction} rule for the custom call '{name}'")


def _all_results(op: ir.Operation, *_: object) -> Sequence[int]:
    return range(len(op.results))


class Target(NamedTuple):
    """The rules of the custom calls of one target."""

    forward: Callable[[Forward, ir.Operation], None] = _refuse
    reverse: Callable[[Reverse, ir.Operation], None] = _refuse
    batch: Callable[[Batch, ir.Operation], None] = Batch.lane_by_lane
    lanes: Callable[[ir.Operation, int, Sequence[int]], Sequence[int]] = _all_results
    is_collective: Callable[[ir.Operation], bool] = lambda _: False
    may_idle: Callable[[ir.Operation], bool] = lambda _: True
    """These two are as in the `registry`."""
    has_own_primal: Callable[[ir.Operation], bool] = lambda _: False
    """Whether the derivative rules of a call may give other results than the call does."""
    vary: Callable[[ir.Operation, Sequence[int]], None] = lambda *_: None
    """Tells such a call which operands vary, before its function is differentiated."""
    varying: Callable[[ir.Operation, Sequence[int]], Sequence[int]] = _all_results
    """Returns the results of such a call that vary with these operands."""
    acts: Callable[[ir.Operation], bool] = hlo.has_effects
    """Whether a call has a side effect, or the rule that will give its results has."""
    can_silence: Callable[[ir.Operation], bool] = lambda _: False
    silence: Callable[[ir.Operation], None] = lambda _: None
    """Has a call give its results without its side effects."""


def _batch_lane_max(b: Batch, op: ir.Operation) -> None:
    is_flag = hlo.element_type(op.result) == types.integer(1)
    op.operands[0] = hlo.reduce(op.operands[0], [0], "or" if is_flag else "maximum")


def _batch_sharding(b: Batch, op: ir.Operation) -> None:
    """The constraint does not fit an axis more, and a loop over the lanes would gather them."""
    b.replace(op, list(op.operands))


TARGETS = {
    "Sharding": Target(Forward.linear, partial(add_transposes, same_again), _batch_sharding),
    lane_max.TARGET: Target(batch=_batch_lane_max, lanes=lambda *_: ()),
}


def target_of(op: ir.Operation) -> Target:
    return TARGETS.get(walk.text(op, "call_target_name"), Target(may_idle=lambda _: False))


@Forward.rules("stablehlo.custom_call")
def _custom_call_forward(f: Forward, op: ir.Operation) -> None:
    target_of(op).forward(f, op)


@Reverse.rules("stablehlo.custom_call")
def _custom_call_reverse(r: Reverse, op: ir.Operation) -> None:
    target_of(op).reverse(r, op)


@Batch.rules("stablehlo.custom_call")
def _batch_custom_call(b: Batch, op: ir.Operation) -> None:
    target_of(op).batch(b, op)


@registry.lanes("stablehlo.custom_call")
def _custom_call_lanes(op: ir.Operation, size: int, mapped: Sequence[int]) -> Sequence[int]:
    return target_of(op).lanes(op, size, mapped)


registry.collective["stablehlo.custom_call"] = lambda op: target_of(op).is_collective(op)
registry.may_idle["stablehlo.custom_call"] = lambda op: target_of(op).may_idle(op)


def _listeners(function: ir.Operation) -> list[ir.Operation]:
    return [
        x for x in walk.named(function, "stablehlo.custom_call") if target_of(x).has_own_primal(x)
    ]


def tell_varied(workspace: Workspace, root: ir.Operation, arguments: tuple[int, ...]) -> None:
    """Tell the custom calls which of their operands vary: in `root`, and in copies of its callees.

    Each answers which of its results vary, and is marked so for activity analysis.
    The drivers do not come to a call whose derivative is not needed, and may copy it beforehand.
    """
    symbols = workspace.symbols
    holders: set[ir.Operation] = set()
    for function in workspace.closure(root):
        if _listeners(function) or not holders.isdisjoint(symbols.callees(function)):
            holders.add(function)

    def spread(op: ir.Operation, given: tuple[int, ...]) -> Sequence[int]:
        if not given:
            return ()
        if (callee := symbols.callee(op)) is None:
            return target_of(op).varying(op, given)
        return results(callee, given)

    def calls(function: ir.Operation) -> list[ir.Operation]:
        return [x for x in walk.named(function, "func.call") if symbols.callee(x) in holders]

    def varied_in(function: ir.Operation, arguments: tuple[int, ...]) -> set[Node]:
        graph, asked = workspace.activity_graph(function), {*_listeners(function), *calls(function)}
        spreads = {op: partial(spread, op) for op in graph.aliasing.ops if op in asked}
        return flow.spread(graph.successors, [graph.arguments[i] for i in arguments], spreads)

    @cache
    def results(function: ir.Operation, arguments: tuple[int, ...]) -> Sequence[int]:
        end = walk.terminator(walk.body(function))
        return positions(end.operands, varied_in(function, arguments))

    def define(function: ir.Operation, _: ir.Operation, arguments: tuple[int, ...]) -> None:
        varied = varied_in(function, arguments)
        for op in _listeners(function):
            target_of(op).vary(op, given := positions(op.operands, varied))
            if given and not varied.issuperset(op.results):
                op.attributes[VARYING] = build.i64s(positions(op.results, varied))
        for call in calls(function):
            if given := positions(call.operands, varied):
                retarget(call, copies(symbols[walk.text(call, "callee")], given))

    if root in holders:
        copies = Variants(workspace.copier("varied"), define)
        define(root, root, arguments)
        copies.finish()
