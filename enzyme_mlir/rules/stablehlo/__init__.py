"""The rules of StableHLO and CHLO. None of them needs jaxlib."""

from enzyme_mlir.rules.stablehlo import (  # noqa: F401
    control,
    convolution,
    elementwise,
    expansions,
    generated_partials,
    hints,
    indexing,
    linear_algebra,
    reductions,
    shapes,
    windows,
)
