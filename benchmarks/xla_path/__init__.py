"""JAX programs under the transforms of `enzyme_mlir.jax`, beside JAX's own."""
