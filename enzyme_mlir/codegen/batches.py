"""Chooses between the two forms of an `enzyme.batch`: ops on whole tensors, or loops.

    enzyme.batch @f(%x) {batch_shape = 1000}   ==>   enzyme.batch @f(%x) {enzyme.as_loops, ...}

Expansion follows the choice unless the batch is itself being transformed.
"""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.codegen.target import Target
from enzyme_mlir.dialect.generated_ops import BatchOp
from enzyme_mlir.dialect.marks import AS_LOOPS, LOOP_IF_SMALL
from enzyme_mlir.ir import build, walk

_MAX_WHOLE_BATCH = 64
_MAX_SMALL_ELEMENT = 32


def schedule_batches(module: ir.Operation, target: Target) -> None:
    """On a grid each element gets a thread.

    Elsewhere, each op of a long batch would make a pass over memory. If the elements are a few
    numbers each, a loop keeps them in registers, and its iterations can still run on vectors.
    """
    for op in walk.named(module, BatchOp.NAME):
        shape = BatchOp(op).batch_shape
        if target.grid:
            op.attributes[AS_LOOPS] = ir.UnitAttr.get()
        elif shape and shape[0] > _MAX_WHOLE_BATCH:
            op.attributes[LOOP_IF_SMALL] = build.i64(_MAX_SMALL_ELEMENT)
