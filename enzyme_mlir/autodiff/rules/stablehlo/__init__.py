"""The rules of StableHLO and CHLO. None of them needs jaxlib."""

from enzyme_mlir.autodiff.rules.stablehlo import (  # noqa: F401
    control,
    custom_calls,
    gather_scatter,
    generated_hlo_partials,
    hlo_convolution,
    hlo_expansions,
    linear_algebra,
    movement,
    reduce,
)
