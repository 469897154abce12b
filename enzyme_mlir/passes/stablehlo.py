"""Shells of the passes that Enzyme-JAX's pipelines name."""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.autodiff.lower.rounding import expand_roundings
from enzyme_mlir.autodiff.stablehlo.folding import fold
from enzyme_mlir.autodiff.stablehlo.raise_values import raise_tensor_ops
from enzyme_mlir.errors import Error

__all__ = ["arith_raise", "batch_to_stablehlo", "fold"]


def arith_raise(op: ir.Operation, stablehlo: bool) -> None:
    if not stablehlo:
        raise Error("arith-raise: MHLO is not supported; leave out 'stablehlo=false'")
    expand_roundings(op)
    raise_tensor_ops(op)
    raise_tensor_ops(op, "enzyme.broadcast")


def batch_to_stablehlo(op: ir.Operation) -> None:
    raise_tensor_ops(op, "enzyme.concat", "enzyme.extract")
