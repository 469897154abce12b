"""What every back end does first: check the program's accesses, and expand its requests."""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.backends.cpu import bounds
from enzyme_mlir.dialect.verifier import enzyme_ops
from enzyme_mlir.transforms.lower import LOWERED


def expand(module: ir.Operation, check_bounds: bool) -> None:
    """Expand the requests. The back end does better with the other enzyme ops than without."""
    if any(op.name not in LOWERED for op in enzyme_ops(module)):
        from enzyme_mlir.transforms.requests.expand import expand_all_requests

        expand_all_requests(module, "cpu")
    if check_bounds:
        bounds.check_bounds(module)
