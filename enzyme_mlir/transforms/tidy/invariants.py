"""Moves out of loops what each trip would compute alike, unless it could fail where none runs."""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.ir import build, rewrite, walk
from enzyme_mlir.transforms.tidy.simplify import run_passes

_PIN = "enzyme.pin"
"""Passes a value on. MLIR does not know this op, so it moves neither it nor its users."""


def hoist_invariants(function: ir.Operation) -> None:
    """MLIR's pass alone would also move a remainder by zero, or a read outside a tensor."""
    pins = []
    for op in filter(behaviour.may_fault, walk.nested(function)):
        with build.before(op):
            op.operands[0] = pinned = build.value(_PIN, [op.operands[0]], op.operands[0].type)
        pins.append(pinned.owner.operation)
    run_passes(function, "loop-invariant-code-motion")
    for pin in pins:
        rewrite.replace(pin, list(pin.operands))
