"""The rules of each dialect. Importing this package fills the tables of the drivers."""

from enzyme_mlir.autodiff import expansions  # noqa: F401
from enzyme_mlir.autodiff.rules import (  # noqa: F401
    func,
    generated_partials,
    generics,
    llvm_memory,
    memory,
    reinterpretations,
    scf,
    stablehlo,
    tensor,
    vector,
    views,
)
