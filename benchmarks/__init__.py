"""The benchmark of enzyme-mlir beside JAX, Enzyme's LLVM engine and C++. Run tools/benchmark."""
