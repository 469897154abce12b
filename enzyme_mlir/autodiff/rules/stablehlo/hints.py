"""Ops that return their operands and tell the compiler something, and custom calls."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from mlir import ir

from enzyme_mlir.autodiff import registry
from enzyme_mlir.autodiff.batch.batch_mode import Batch
from enzyme_mlir.autodiff.differentiator import Differentiator
from enzyme_mlir.autodiff.forward import Forward
from enzyme_mlir.autodiff.reverse.reverse_mode import Reverse
from enzyme_mlir.autodiff.rules.stablehlo.common import lift, linear
from enzyme_mlir.autodiff.stablehlo import shardings
from enzyme_mlir.ir import walk

_SHARDINGS = ("sdy.sharding_constraint", "sdy.reshard")


@linear(*_SHARDINGS)
def _same_again(op: ir.Operation, seed: ir.Value, _: int) -> ir.Value:
    """An adjoint is sharded as its primal is."""
    copy = op.clone().operation
    copy.operands[0] = seed
    return copy.result


@Batch.rules(*_SHARDINGS)
def _batch_sharding(b: Batch, op: ir.Operation) -> None:
    lanes = "{?}" if op.name == "sdy.sharding_constraint" else "{}"
    lift(b, op, [], sharding=shardings.with_lanes(op.attributes["sharding"], lanes))


def _all_results(op: ir.Operation, size: int, mapped: Sequence[int]) -> Sequence[int]:
    return range(len(op.results))


class Target(NamedTuple):
    """The rules of the custom calls of one target."""

    forward: Callable[[Forward, ir.Operation], None]
    reverse: Callable[[Reverse, ir.Operation], None]
    batch: Callable[[Batch, ir.Operation], None] = Batch.lane_by_lane
    lanes: Callable[[ir.Operation, int, Sequence[int]], Sequence[int]] = _all_results
    has_own_primal: Callable[[ir.Operation], bool] = lambda _: False
    """Whether the derivative rules of a call may give other results than the call does."""
    vary: Callable[[ir.Operation, Sequence[int]], None] = lambda *_: None
    """Tells such a call which operands vary, before its function is differentiated."""


def _sharding_reverse(r: Reverse, op: ir.Operation) -> None:
    r.add(op.operands[0], _same_again(op, r.take_dense(op.result), 0))


TARGETS = {"Sharding": Target(Forward.linear, _sharding_reverse)}


def _target(driver: Differentiator, op: ir.Operation) -> Target:
    if (name := walk.text(op, "call_target_name")) not in TARGETS:
        raise driver.refusal(op, f"no {driver.direction} rule for the custom call '{name}'")
    return TARGETS[name]


@Forward.rules("stablehlo.custom_call")
def _custom_call_forward(f: Forward, op: ir.Operation) -> None:
    _target(f, op).forward(f, op)


@Reverse.rules("stablehlo.custom_call")
def _custom_call_reverse(r: Reverse, op: ir.Operation) -> None:
    _target(r, op).reverse(r, op)


@Batch.rules("stablehlo.custom_call")
def _batch_custom_call(b: Batch, op: ir.Operation) -> None:
    target = TARGETS.get(walk.text(op, "call_target_name"))
    (target.batch if target else Batch.lane_by_lane)(b, op)


@registry.lanes("stablehlo.custom_call")
def _custom_call_lanes(op: ir.Operation, size: int, mapped: Sequence[int]) -> Sequence[int]:
    target = TARGETS.get(walk.text(op, "call_target_name"))
    return (target.lanes if target else _all_results)(op, size, mapped)


@Forward.rules("stablehlo.optimization_barrier")
def _barrier_forward(f: Forward, op: ir.Operation) -> None:
    for operand, result in zip(op.operands, op.results, strict=True):
        f.set_shadow(result, f.shadow(operand))


@Reverse.rules("stablehlo.optimization_barrier")
def _barrier_reverse(r: Reverse, op: ir.Operation) -> None:
    r.add_all(list(op.operands), [r.take(result) for result in op.results])


@Batch.rules("stablehlo.optimization_barrier")
def _batch_barrier(b: Batch, op: ir.Operation) -> None:
    b.widen_operands(op, [i for i, x in enumerate(op.results) if b.has_lanes(x)])
    b.retype(op.results)


@registry.lanes("stablehlo.optimization_barrier")
def _barrier_lanes(op: ir.Operation, size: int, mapped: Sequence[int]) -> Sequence[int]:
    return mapped
