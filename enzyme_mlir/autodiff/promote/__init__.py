"""Carries the derivatives of `f16` and `bf16` values in `f32`, so that their sums round once.

    %a = arith.mulf %dy, %p : f16            %a = arith.mulf (extf %dy), (extf %p) : f32
    %dx = arith.addf %a, %b : f16     ==>    %dx = arith.addf %a, %b : f32
    return %dx                               return (truncf %dx)

This runs on a finished derivative, so no rule knows of it. No op computes both a primal and a
derivative, and no memory holds both, so the primal and its tape stay as they are.
"""

from enzyme_mlir.autodiff.promote.boundary import Callers, add_through_copy, promote

__all__ = ["Callers", "add_through_copy", "promote"]
