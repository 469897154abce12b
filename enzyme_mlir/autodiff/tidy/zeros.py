"""Folds floating-point arithmetic with a zero operand."""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.autodiff.guards import number_in
from enzyme_mlir.ir import build, rewrite, walk

_SUMS = ("arith.addf", "complex.add")
_NEGATIONS = {"arith.subf": "arith.negf", "complex.sub": "complex.neg"}
_PRODUCTS = ("arith.mulf", "complex.mul")
_QUOTIENTS = ("arith.divf", "complex.div")


def is_zero(value: ir.Value) -> bool:
    return number_in(value) == 0


def _folded(op: ir.Operation) -> ir.Value | None:
    left, right = op.operands
    if op.name in _SUMS:
        return right if is_zero(left) else left if is_zero(right) else None
    if op.name in _NEGATIONS:
        if is_zero(right):
            return left
        flags = {"fastmath": op.attributes["fastmath"]}
        return build.value(_NEGATIONS[op.name], [right], None, flags) if is_zero(left) else None
    factors = [left, right] if op.name in _PRODUCTS else [left]
    return next(filter(is_zero, factors), None) if walk.has_fastmath(op, "nnan") else None


def fold_zeros(root: ir.Operation) -> None:
    """Fold `x + 0`, `x - 0` and `0 - x`, and under `fastmath<nnan>` also `0 * x` and `0 / x`."""
    rewrite.apply_to_values(root, (*_SUMS, *_NEGATIONS, *_PRODUCTS, *_QUOTIENTS), _folded)
