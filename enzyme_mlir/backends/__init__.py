"""Back ends: from stock MLIR to code that runs."""
