"""Moving innermost the loop of a generic that walks the most buffers by unit steps.

    generic (j, i) { b[i, j] = a[i, j] }    =>    generic (i, j) { b[i, j] = a[i, j] }

Reduction loops keep their order among themselves, so no sum rounds differently.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from mlir import ir

from enzyme_mlir.ir import build, linalg, types, walk
from enzyme_mlir.ir.linalg import Generic


def interchange_linalg(module: ir.Operation) -> None:
    for op in map(Generic, walk.named(module, linalg.GENERIC)):
        if op.rank > 1 and (innermost := _best_innermost(op)) != op.rank - 1:
            _interchange(op, [*(loop for loop in range(op.rank) if loop != innermost), innermost])


def _best_innermost(op: Generic) -> int:
    scores = [0.0 if reduces else 0.5 for reduces in op.reductions]
    for operand in op.operands:
        if types.is_strided(type_ := operand.value.type):
            axes = zip(operand.loops, types.layout(type_).strides, types.shape(type_), strict=True)
            for loop, stride, extent in axes:
                if loop is not None:
                    scores[loop] += -8 if extent == 1 else 1 if stride == 1 else -1
    movable = [*op.parallel_loops, *op.reduction_loops[-1:]]
    return max(movable, key=lambda loop: (scores[loop], loop))


def _interchange(op: Generic, order: Sequence[int]) -> None:
    """Make the loop `order[k]` of a generic its loop `k`."""
    renumbered, attributes = np.argsort(order).tolist(), op.op.attributes
    substitution = linalg.projection(op.rank, renumbered)
    indices = [[x.compose(substitution) for x in operand.map.results] for operand in op.operands]
    maps = [ir.AffineMapAttr.get(ir.AffineMap.get(op.rank, 0, each)) for each in indices]
    kinds = list(ir.ArrayAttr(attributes["iterator_types"]))
    attributes["indexing_maps"] = ir.ArrayAttr.get(maps)
    attributes["iterator_types"] = ir.ArrayAttr.get([kinds[loop] for loop in order])
    for index, loop in linalg.ivs_read(op.body):
        index.attributes["dim"] = build.i64(renumbered[loop])
