"""What a back end does first: guard the program as it was written, and expand its requests."""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.autodiff.lower import LOWERED
from enzyme_mlir.autodiff.prepare.truncations import keep_truncations
from enzyme_mlir.autodiff.requests.regions import outline_regions
from enzyme_mlir.codegen import bounds
from enzyme_mlir.dialect.diagnostics import mlir_errors
from enzyme_mlir.dialect.verifier import enzyme_ops
from enzyme_mlir.ir import rewrite, walk


def guard(module: ir.Operation, check_bounds: bool) -> None:
    with mlir_errors():
        keep_truncations(module)
        if check_bounds:
            outline_regions(module)
            bounds.check_bounds(module)


def expand(module: ir.Operation, check_bounds: bool) -> None:
    """Expand for the CPU, whose back end does better with the other enzyme ops than without."""
    guard(module, check_bounds)
    if any(op.name not in LOWERED for op in enzyme_ops(module)):
        from enzyme_mlir.autodiff.requests.expand import expand_all_requests

        expand_all_requests(module, "cpu")
    for op in walk.named(module, "memref.assume_alignment") if check_bounds else ():
        # The promise gains too little to be worth a check, and a false one ends the process.
        rewrite.replace(op, list(op.operands))
