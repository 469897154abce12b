"""Rewrites of most ops into a few others. Importing this package fills `registry.expansion`.

They need no driver, so a back end can use one for an op that it cannot lower.
"""

from enzyme_mlir.autodiff.expansions import (  # noqa: F401
    arith_expansions,
    byte_view_expansions,
    gpu,
    libm,
    linalg_expansions,
    memref_expansions,
    scf_expansions,
    tensor_expansions,
    vector_expansions,
    vector_memory,
)
