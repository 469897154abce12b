"""The CPU back end."""

from enzyme_mlir.backends.cpu.pipeline import lower_to_llvm

__all__ = ["lower_to_llvm"]
