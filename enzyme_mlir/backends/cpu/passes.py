"""Running MLIR's own passes."""

from __future__ import annotations

from mlir import ir
from mlir.passmanager import PassManager

from enzyme_mlir.dialect.diagnostics import mlir_errors


def run(module: ir.Operation, *passes: str) -> None:
    """Verify `module`, since a pass may abort on invalid IR, and run `passes` on it."""
    manager = PassManager.parse(f"builtin.module({','.join(passes)})", module.context)
    manager.enable_verifier(False)
    with mlir_errors():
        module.verify()
        manager.run(module)
