"""The rules of StableHLO and CHLO. None of them needs jaxlib."""

from enzyme_mlir.autodiff.rules.stablehlo import (  # noqa: F401
    control,
    gather_scatter,
    generated_hlo_partials,
    hints,
    hlo_convolution,
    hlo_elementwise,
    hlo_expansions,
    linear_algebra,
    movement,
    reduce,
    reduce_window,
)
