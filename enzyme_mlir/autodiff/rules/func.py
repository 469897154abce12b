"""Calls that were not inlined. Each transform calls a variant of the callee."""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.analysis.choices import Level
from enzyme_mlir.autodiff.batch.batch_mode import Batch
from enzyme_mlir.autodiff.forward import Forward
from enzyme_mlir.autodiff.reverse.lifetimes import REPLAY_MARK
from enzyme_mlir.autodiff.reverse.reverse_mode import Ports, Reverse
from enzyme_mlir.autodiff.rules import checkpoint_schedules, ruled_calls
from enzyme_mlir.autodiff.rules.stablehlo import rematerialization
from enzyme_mlir.autodiff.workspace import retarget
from enzyme_mlir.dialect.marks import RECOMPUTE
from enzyme_mlir.ir import build, types


@Forward.rules("func.call")
def _call_forward(f: Forward, op: ir.Operation) -> None:
    if f.mode.handles_only and f.workspace.symbols.callee(op) is None:
        if f.workspace.symbols.ruled_callee(op) is not None:
            ruled_calls.refuse_returned_buffers(f, op)
        return
    if (function := f.workspace.symbols.ruled_callee(op)) is not None:
        ruled_calls.forward(f, op, function)
        return
    callee, marks = f.callee(op), f.activity.marks_of(op)
    shadowed = f.mode.shadowed(callee, marks)
    level = Level.KEPT if f.mode.handles_only else f.level_of_shadows(op)
    if RECOMPUTE in op.attributes and all(f.shadow(op.operands[i]) for i in shadowed.arguments):
        level = f.discards.highest(op.operands)
    retarget(op, f.mode.variant(callee, marks, level))
    with build.before(op):
        shadows = [f.dense(op.operands[position]) for position in shadowed.arguments]
    f.extend(op, shadows, shadowed.results)


@Reverse.rules("func.call")
def _call_reverse(r: Reverse, op: ir.Operation) -> None:
    if REPLAY_MARK in op.attributes:
        checkpoint_schedules.CheckpointedLoop(r, op).build_adjoint()
        return
    if RECOMPUTE in op.attributes:
        rematerialization.reverse(r, op)
        return
    if (function := r.workspace.symbols.ruled_callee(op)) is not None:
        ruled_calls.reverse(r, op, function)
        return
    callee, marks, operands = r.callee(op), r.activity.marks_of(op), list(op.operands)
    stable = [
        position
        for position, operand in enumerate(operands)
        if types.is_handle(operand.type) and not r.is_overwritten(operand, after=True)
    ]
    # The caller can usually recompute an index, where the callee would have to save it.
    stable += [position for position, x in enumerate(operands) if x.type == types.index()]
    ports = Ports.of(callee, marks)
    sweeps = r.mode.split(callee, marks, stable, r.level_of_seeds(op))
    retarget(op, sweeps.forward)
    given = [operands[position] for position in stable]
    given += [r.shadow(operands[position]) for position in ports.shadows]
    given += [r.take_dense(op.results[position]) for position in ports.seeds]
    call = build.call(sweeps.reverse, given)
    r.sweeps.calls.append((op, call, sweeps))
    r.add_all([operands[position] for position in ports.gradients], list(call.results))


@Batch.rules("func.call")
def _batch_call(b: Batch, op: ir.Operation) -> None:
    symbols = b.mode.workspace.symbols
    if (callee := symbols.callee(op)) is None and (ruled := symbols.ruled_callee(op)) is not None:
        ruled_calls.batch(b, op, ruled)
    elif callee is None or b.diverges(op):
        b.lane_by_lane(op)
    else:
        retarget(op, b.mode.variant(callee, b.marks_of(op)))
        b.retype(op.results)
