"""Whether running the iterations of an outer loop in step pays, and how many then should."""

from __future__ import annotations

import math
from functools import cache, partial

from mlir import ir

from enzyme_mlir.analysis.indices import Element
from enzyme_mlir.analysis.joins import Range
from enzyme_mlir.analysis.reductions import terms_of_sum
from enzyme_mlir.codegen.outer_vectorization.row_packing import pack_rows
from enzyme_mlir.codegen.outer_vectorization.uniformity import Uniformity
from enzyme_mlir.codegen.target import Target
from enzyme_mlir.ir import walk

# What an op costs for one iteration, against 1 for a scalar op.
_FOR_A_REGISTER = 1.2
"""Shared by the iterations whose lanes it holds."""
_SHORT_STREAM = 0.2
"""On top of that, in an innermost loop that LLVM may vectorize by itself."""
_ACROSS_LANES = 0.5
_LANE_BY_LANE = 6.0
_ITERATIONS = 16
_WORTHWHILE = 0.7


def lanes(target: Target) -> int:
    """Several registers' worth, so that a chain of dependent ops does not leave the core idle."""
    return 4 * target.lanes(8)


def prepare(loop: ir.Operation, target: Target) -> str | None:
    """Pack the rows that `loop` reads, and return why it should not be vectorized, if so."""
    uniformity = Uniformity(loop)
    if uniformity.obstacle() is None and pack_rows(uniformity):
        uniformity = Uniformity(loop)
    if (reason := uniformity.obstacle()) is not None:
        return reason
    on_vectors = _FOR_A_REGISTER / target.lanes(8)
    frequency = cache(partial(_frequency, loop))
    weights = {op: frequency(op.block) for op in walk.nested(loop)[1:]}
    scalar = {
        op: weight * _is_work(op) * (on_vectors + _SHORT_STREAM if _is_streamed(op) else 1)
        for op, weight in weights.items()
    }
    cost = 0.0
    for op in uniformity.in_step:
        is_shared = op in uniformity.additions
        cost += weights[op] * (_ACROSS_LANES if is_shared else on_vectors * _is_work(op))
    for op in uniformity.apart:
        cost += weights[op] * _LANE_BY_LANE * (0.5 if op.name == "scf.if" else 1)
        cost += sum(scalar[inner] for inner in walk.nested(op))
    pays = cost < _WORTHWHILE * sum(scalar.values())
    return None if pays else "running its iterations in step is estimated to gain too little"


def _frequency(loop: ir.Operation, block: ir.Block) -> float:
    """Return a guess of how often `block` runs in an iteration of `loop`."""

    def runs(parent: ir.Operation) -> float:
        count = Range.of(parent).static_count() if parent.name == "scf.for" else None
        return 0.5 if parent.name == "scf.if" else _ITERATIONS if count is None else count

    return math.prod(map(runs, walk.around(block.operations[0].operation, loop)))


def _is_work(op: ir.Operation) -> bool:
    is_arithmetic = any(isinstance(x.type, ir.FloatType) for x in op.operands)
    return (
        not len(op.regions) and op.name != "scf.yield" and (is_arithmetic or bool(Element.of(op)))
    )


def _is_streamed(op: ir.Operation) -> bool:
    loop = op.block.owner.operation
    return (
        loop.name == "scf.for"
        and not any(len(inner.regions) for inner in walk.ops(op.block))
        and all(terms_of_sum(loop, position) for position in range(len(loop.results)))
    )
