"""Between the enzyme ops that derivatives are made of and the ops that stock MLIR knows."""

from __future__ import annotations

from collections.abc import Collection

from mlir import ir

from enzyme_mlir.autodiff.lower import stack_buffers
from enzyme_mlir.autodiff.lower.enzyme_ops import EXPANSIONS
from enzyme_mlir.autodiff.lower.raising import raise_lane_ops
from enzyme_mlir.ir import rewrite

__all__ = ["LOWERED", "lower_to_stock", "raise_lane_ops"]

LOWERED = frozenset({*stack_buffers.NAMES, *EXPANSIONS})
"""The ops that `lower_to_stock` can lower."""


def lower_to_stock(module: ir.Operation, names: Collection[str] | None = None) -> None:
    """Replace the enzyme ops in `LOWERED`, or only those in `names`, by stock ops.

    The ops on stacks and cells go together: naming one lowers them all, and their tensors then
    move through `enzyme.read` and `enzyme.write`.
    """
    wanted = LOWERED if names is None else LOWERED.intersection(names)
    with module.context, module.location:
        if wanted & stack_buffers.NAMES:
            stack_buffers.lower_stacks(module)
        rewrite.apply(module, {x: EXPANSIONS[x] for x in wanted - stack_buffers.NAMES})
