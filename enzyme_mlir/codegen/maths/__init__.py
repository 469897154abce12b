"""The `math` ops that LLVM lacks, or computes one element at a time."""
