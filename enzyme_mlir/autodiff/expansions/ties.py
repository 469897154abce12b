"""A tie goes to the first operand, but MLIR moves a constant to the right of a maximum or minimum.

arith.maximumf %c, %x   ==>   arith.maximumf (%x == %c ? ignore_derivatives(%x) : %x), %c
"""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.autodiff import registry
from enzyme_mlir.ir import build, walk

_FOLDED = ("arith.", "math.", "tensor.splat", "tensor.from_elements", "vector.broadcast")
_MAX_DEPTH = 4


def _folds_to_constant(value: ir.Value, depth: int = _MAX_DEPTH) -> bool:
    op = walk.definer(value)
    if op is None or not depth or not op.name.startswith(_FOLDED):
        return False
    return all(_folds_to_constant(operand, depth - 1) for operand in op.operands)


@registry.replacement("arith.maximumf", "arith.minimumf", "arith.maxnumf", "arith.minnumf")
def _constant_first(op: ir.Operation) -> list[ir.Value] | None:
    constant, x = op.operands
    if not _folds_to_constant(constant) or _folds_to_constant(x):
        return None
    fixed = build.value("enzyme.ignore_derivatives", [x])
    x = build.select(build.cmpf("oeq", x, constant), fixed, x)
    return [build.value(op.name, [x, constant], None, walk.attributes(op))]
