"""Neural-network kernels: in-place functions over memrefs, to call from your own module."""

from enzyme_mlir.nn.convolution import conv
from enzyme_mlir.nn.indexing import gather, scatter
from enzyme_mlir.nn.kernel import Kernel
from enzyme_mlir.nn.masking import dropout
from enzyme_mlir.nn.pooling import lp_pool, max_pool, mean_pool

__all__ = ["Kernel", "conv", "dropout", "gather", "lp_pool", "max_pool", "mean_pool", "scatter"]
