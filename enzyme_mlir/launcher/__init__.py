"""Running CUDA programs. This package imports NumPy and `cuda-bindings`, and never MLIR."""

from enzyme_mlir.launcher.arrays import DeviceArray
from enzyme_mlir.launcher.program import Program, load

__all__ = ["DeviceArray", "Program", "load"]
