"""The rules of each dialect. Importing this package fills the tables in `transforms.registry`."""

from enzyme_mlir.rules import (  # noqa: F401
    calls,
    checkpoints,
    elementwise,
    generated_partials,
    libm,
    linalg,
    linalg_adjoints,
    linalg_expansions,
    memory,
    memref_expansions,
    scf,
    scf_expansions,
    stacks,
    tensor,
    tensor_expansions,
    views,
)
