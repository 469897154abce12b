"""Small helpers over the MLIR bindings: types, walking, building and rewriting."""

from enzyme_mlir.ir import bindings

bindings.mend()
