"""Shells of the passes that lower enzyme ops."""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.autodiff.lower import lower_to_stock
from enzyme_mlir.autodiff.tidy.cleanup import MEMORY_OPS


def to_memref(module: ir.Operation) -> None:
    lower_to_stock(module, [*MEMORY_OPS, "enzyme.fill_zero"])


def batch_to_tensor(op: ir.Operation) -> None:
    lower_to_stock(op, ["enzyme.concat", "enzyme.extract"])


def binomial_progress(op: ir.Operation) -> None:
    lower_to_stock(op, ["enzyme.binomial_progress"])


def affine_atomics(op: ir.Operation) -> None:
    lower_to_stock(op, ["enzyme.affine_atomic_rmw"])


def keep(op: ir.Operation) -> None:
    """Leave the IR as it is, for a flag whose work upstream needs and we do not."""
