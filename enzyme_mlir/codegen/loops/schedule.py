"""Chooses how the loops of each generic on buffers run.

The loop that walks the most buffers by unit steps moves innermost, and runs on vectors if it is a
long reduction. LLVM vectorizes the rest.

    generic (j, i) { b[i, j] = a[i, j] }    =>    generic (i, j) { b[i, j] = a[i, j] }

Reduction loops keep their order among themselves, so no sum rounds differently. Contractions have
been tiled by now.
"""

from __future__ import annotations

import numpy as np
from mlir import ir

from enzyme_mlir.analysis.reductions import Step
from enzyme_mlir.codegen.loops import vector_reductions
from enzyme_mlir.codegen.target import Target
from enzyme_mlir.ir import build, linalg, rewrite, types, walk
from enzyme_mlir.ir.linalg import Generic


def schedule_linalg(module: ir.Operation, target: Target) -> None:
    for op in walk.named(module, linalg.GENERIC):
        generic = Generic(op)
        if generic.rank > 1 and (innermost := _best_innermost(generic)) != generic.rank - 1:
            _interchange(generic, innermost)
        if not vector_reductions.vectorize(Generic(op), target):
            _fuse_ordered_sums(Generic(op))


def _fuse_ordered_sums(op: Generic) -> None:
    """Make one op of `sum + a * b`, where flags allow it, as a tile's is.

    LLVM would multiply vectors and add their lanes, and round a small op unlike a large one.
    """
    for step in filter(None, map(Step.between, op.previous, op.yields)):
        product = walk.definer(step.term)
        if (
            any(op.reductions[-1:])
            and isinstance(step.term.type, (ir.F32Type, ir.F64Type))
            and product is not None
            and (product.name, step.op.name) == ("arith.mulf", "arith.addf")
            and all(walk.has_fastmath(x, "contract") for x in (product, step.op))
            and not step.is_reorderable
        ):
            with build.before(step.op):
                fused = build.value("llvm.intr.fmuladd", [*product.operands, step.total])
            rewrite.replace(step.op, [fused])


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


def _interchange(op: Generic, innermost: int) -> None:
    order = [*(loop for loop in range(op.rank) if loop != innermost), innermost]
    renumbered, attributes = np.argsort(order).tolist(), op.op.attributes
    substitution = linalg.projection(op.rank, renumbered)
    indices = [[x.compose(substitution) for x in operand.map.results] for operand in op.operands]
    maps = [ir.AffineMapAttr.get(ir.AffineMap.get(op.rank, 0, each)) for each in indices]
    kinds = list(ir.ArrayAttr(attributes["iterator_types"]))
    attributes["indexing_maps"] = ir.ArrayAttr.get(maps)
    attributes["iterator_types"] = ir.ArrayAttr.get([kinds[loop] for loop in order])
    for index, loop in linalg.ivs_read(op.body):
        index.attributes["dim"] = build.i64(renumbered[loop])
