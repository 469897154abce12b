"""From any mix of enzyme ops to stock MLIR."""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.dialect.diagnostics import mlir_errors
from enzyme_mlir.dialect.verifier import enzyme_ops
from enzyme_mlir.errors import error_at
from enzyme_mlir.ir import walk
from enzyme_mlir.transforms.lower import LOWERED, lower_to_stock
from enzyme_mlir.transforms.requests.expander import REQUESTS, Target, expand_requests
from enzyme_mlir.transforms.requests.regions import outline_regions
from enzyme_mlir.transforms.stablehlo import raise_module
from enzyme_mlir.transforms.tidy.simplify import simplify

__all__ = ["REQUESTS", "expand", "expand_all_requests"]


def expand_all_requests(module: ir.Operation, target: Target = None) -> None:
    """Expand every request in a valid module, and leave only enzyme ops that can be lowered."""
    with module.context, module.location, mlir_errors():
        outline_regions(module)
        expand_requests(module, REQUESTS, target=target)
    for op in enzyme_ops(module):
        if op.name not in LOWERED:
            raise error_at(op, f"'{op.name}' has no expansion into stock ops")


def expand(module: ir.Operation) -> None:
    """Expand every request in a valid module, and leave only ops that stock `mlir-opt` knows."""
    expand_all_requests(module)
    with module.context, module.location, mlir_errors():
        for inner in walk.named(module, "builtin.module"):
            raise_module(inner)
        lower_to_stock(module)
        simplify(module)
