"""Small helpers over the MLIR bindings: types, walking, building and rewriting."""
