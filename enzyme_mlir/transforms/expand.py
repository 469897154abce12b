"""From any mix of enzyme ops to stock MLIR."""

from __future__ import annotations

from mlir import ir
from mlir.passmanager import PassManager

from enzyme_mlir.dialect.diagnostics import mlir_errors
from enzyme_mlir.dialect.verifier import enzyme_ops
from enzyme_mlir.errors import error_at
from enzyme_mlir.transforms.lower import lower_to_stock
from enzyme_mlir.transforms.regions import outline_regions
from enzyme_mlir.transforms.requests import expand_requests

REQUESTS = ("enzyme.fwddiff", "enzyme.autodiff", "enzyme.batch")


def expand(module: ir.Operation) -> None:
    """Expand every request in a valid module, and leave only ops that stock `mlir-opt` knows."""
    with module.context, module.location, mlir_errors():
        if not enzyme_ops(module):
            return
        outline_regions(module)
        expand_requests(module, REQUESTS)
        lower_to_stock(module)
        if left := enzyme_ops(module):
            raise error_at(left[0], f"'{left[0].name}' has no expansion into stock ops")
        module.verify()
        PassManager.parse("any(canonicalize,cse)").run(module)
