"""The binary ops that accumulate, and what is known of each."""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.analysis.additions import is_relaxed
from enzyme_mlir.codegen import simd
from enzyme_mlir.ir import build

_ROUNDING = {"arith.addf": -0.0, "arith.mulf": 1.0}
_EXACT = {"arith.addi": 0, "arith.muli": 1, "arith.xori": 0}
IDEMPOTENT = frozenset(
    f"arith.{name}"
    for name in "maximumf minimumf maxnumf minnumf maxsi minsi maxui minui andi ori".split()
)


def is_fold(op: ir.Operation) -> bool:
    """Whether `op` is associative and commutative, but for rounding."""
    is_known = op.name in _ROUNDING or op.name in _EXACT or op.name in IDEMPOTENT
    return is_known and simd.is_scalar(op.result.type)


def is_order_free(op: ir.Operation) -> bool:
    """Whether a fold gives one result in any order, or has the flag that allows any."""
    return op.name not in _ROUNDING or is_relaxed(op)


def neutral(op: ir.Operation, init: ir.Value) -> ir.Value:
    """Build a start for a part of a fold, when another part starts from `init`."""
    if op.name in IDEMPOTENT:
        return init
    return build.constant({**_ROUNDING, **_EXACT}[op.name], init.type)
