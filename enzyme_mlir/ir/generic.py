"""Moved to `linalg`."""

from enzyme_mlir.ir.linalg import GENERIC as NAME
from enzyme_mlir.ir.linalg import Generic, Operand, create, iv, ivs_read, trim

__all__ = ["NAME", "Generic", "Operand", "create", "iv", "ivs_read", "trim"]
