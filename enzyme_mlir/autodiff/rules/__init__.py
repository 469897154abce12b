"""The rules of each dialect. Importing this package fills the tables of the drivers."""

from enzyme_mlir.autodiff import expansions
from enzyme_mlir.autodiff.rules import (  # noqa: F401
    cf,
    checkpoint_schedules,
    elementwise,
    func,
    generated_partials,
    linalg_adjoints,
    linalg_tangents,
    llvm_aggregates,
    llvm_memory,
    memory,
    reinterpretations,
    scaling,
    scf,
    stablehlo,
    stacks,
    tensor,
    vector,
    views,
)

libm = expansions.libm
