"""Code in the `llvm` dialect, as compilers of C emit it."""
