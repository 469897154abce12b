"""The CUDA back end: kernels as PTX, and a plan by which `enzyme_mlir.launcher` runs them."""
