"""Loop-invariant code motion, of what cannot fail where the loop has no iteration."""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.analysis import behaviour, shapes
from enzyme_mlir.dialect.checkpoints import LOOPS
from enzyme_mlir.dialect.mlir_passes import run_passes
from enzyme_mlir.ir import build, rewrite, types, walk

_PIN = "enzyme.pin"
"""Passes a value on. MLIR does not know this op, so it moves neither it nor its users."""
_ON_WHOLE_TENSORS = ("arith.select", "linalg.", "tensor.cast", "tensor.concat", "tensor.pad")


def hoist_invariants(function: ir.Operation) -> None:
    """MLIR's pass alone would also move a remainder by zero, or a read outside a tensor."""
    if not walk.named(function, *LOOPS):
        return
    pins = []
    for op in filter(_must_stay, walk.nested(function)):
        with build.before(op):
            op.operands[0] = pinned = build.value(_PIN, [op.operands[0]], op.operands[0].type)
        pins.append(pinned.owner.operation)
    run_passes(function, "loop-invariant-code-motion")
    for pin in pins:
        rewrite.replace(pin, list(pin.operands))


def _must_stay(op: ir.Operation) -> bool:
    """Shapes have to agree only if the loop around the op runs."""
    if behaviour.may_fault(op):
        return True
    if not (behaviour.is_arithmetic(op.name) or op.name.startswith(_ON_WHOLE_TENSORS)):
        return False
    tensors = [x for x in op.operands if types.is_tensor(x.type)]
    if not any(types.is_dynamic(x.type) for x in tensors):
        return False
    return op.name.startswith("tensor.") or len(set(map(_shape_source, tensors))) > 1


def _shape_source(tensor: ir.Value) -> ir.Value:
    while len(sources := shapes.same_shape_as(tensor)) == 1 and not shapes.is_joined(tensor):
        tensor = sources[0]
    return tensor
