"""Stacks. In reverse, a push becomes a pop of the adjoint, and a pop becomes a push."""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.autodiff import registry
from enzyme_mlir.autodiff.batch.batch_mode import Batch
from enzyme_mlir.autodiff.forward import Forward
from enzyme_mlir.autodiff.reverse.reverse_mode import Reverse
from enzyme_mlir.ir import buffers, types

_OPS = ("enzyme.init", "enzyme.push", "enzyme.pop")


@registry.shadow_allocation("enzyme.init")
def _shadow_stack(op: ir.Operation) -> ir.Value:
    return op.clone().operation.result


@Forward.rules(*_OPS)
def _forward(f: Forward, op: ir.Operation) -> None:
    f.repeat(op, range(len(op.operands)))


@Reverse.rules(*_OPS)
def _reverse(r: Reverse, op: ir.Operation) -> None:
    if op.name == "enzyme.init" or types.holds_handles(op.operands[0].type):
        return
    shadow = r.shadow(op.operands[0])
    if op.name == "enzyme.push":
        r.add(op.operands[1], buffers.pop(shadow))
    else:
        buffers.push(shadow, r.take_dense(op.result))


@Batch.rules(*_OPS)
def _batch(b: Batch, op: ir.Operation) -> None:
    b.widen_operands(op, range(len(op.operands)))
    b.retype(op.results)
