"""The one op of `cf` that is left once branches are structured."""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.autodiff.batch.batch_mode import Batch
from enzyme_mlir.ir import buffers, build, linalg, types


@Batch.rules("cf.assert")
def _batch_assert(_: Batch, op: ir.Operation) -> None:
    """One test for all lanes keeps the code around it in one block."""
    holds = build.splat(build.constant(1, types.integer(1)), [])
    maps = [linalg.projection(1, [0]), linalg.projection(1, [])]
    every = linalg.generic(op.operands, [holds], maps, [True], lambda x: [build.arith("andi", *x)])
    op.operands[0] = buffers.load(every.result, [])
