"""Between the enzyme ops that derivatives are made of and the ops that stock MLIR knows."""

from __future__ import annotations

from collections.abc import Collection

from mlir import ir

from enzyme_mlir.ir import build, rewrite, walk
from enzyme_mlir.transforms.lower import expansions, stacks
from enzyme_mlir.transforms.lower.raising import raise_lane_ops

__all__ = ["LOWERED", "lower_to_stock", "raise_lane_ops"]

LOWERED = frozenset({*stacks.NAMES, *expansions.EXPANSIONS})
"""The ops that `lower_to_stock` can lower."""


def lower_to_stock(module: ir.Operation, names: Collection[str] | None = None) -> None:
    """Replace the enzyme ops in `LOWERED`, or only those in `names`, by stock ops.

    The ops on stacks and cells go together: naming one lowers them all, and their tensors then
    move through `enzyme.read` and `enzyme.write`.
    """
    wanted = LOWERED if names is None else LOWERED.intersection(names)
    with module.context, module.location:
        if wanted & stacks.NAMES:
            stacks.lower_stacks(module)
        for op in walk.named(module, *(wanted - stacks.NAMES)):
            with build.before(op):
                values = expansions.EXPANSIONS[op.name](op)
            rewrite.replace(op, values)
