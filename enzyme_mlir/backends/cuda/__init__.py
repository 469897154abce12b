"""The CUDA back end: kernels as PTX, and a plan by which `enzyme_mlir.launcher` runs them."""

from enzyme_mlir.backends.cuda.pipeline import compile_module, lower_to_nvvm

__all__ = ["compile_module", "lower_to_nvvm"]
