"""`linalg.generic` and `tensor.generate` over small tensors, on vectors.

The body runs on all points of the parallel loops at once. Reduction loops are unrolled in order,
so that sums round as the loops would round them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from mlir import ir

from enzyme_mlir.codegen import simd
from enzyme_mlir.codegen.registers.register_file import RegisterFile, Rule
from enzyme_mlir.codegen.simd import Positions
from enzyme_mlir.ir import linalg, remarks, walk
from enzyme_mlir.ir.linalg import Generic

_MAX_UNROLLED_OPS = 256


def _generate(op: ir.Operation, file: RegisterFile) -> list[ir.Value] | None:
    if not simd.is_scalar_arithmetic(walk.body(op)):
        return None
    extents = file.shape(op.result)
    indices = [simd.index_vector(coordinates) for coordinates in np.indices(extents)]
    (vector,) = simd.on_vectors(walk.body(op), indices, (), math.prod(extents))
    return [simd.shuffle(vector, simd.positions(extents))]


def _generic(op: ir.Operation, file: RegisterFile) -> list[ir.Value] | None:
    view, operands = Generic(op), list(op.operands)
    if not view.outputs or not all(file.fits(x) or simd.is_scalar(x.type) for x in operands):
        return None
    counts, reduced = view.trip_counts(lambda x, axis: file.shape(x)[axis]), view.reduction_loops
    steps, size = [counts[loop] for loop in reduced], len(view.body.operations)
    is_long = reduced and math.prod(steps) * size > _MAX_UNROLLED_OPS
    if is_long or not view.has_plain_outputs or not simd.is_scalar_arithmetic(view.body):
        return None

    # The points of the parallel loops are laid out as the first output is.
    extents = file.shape(view.outputs[0].value)
    length = math.prod(extents)
    grid = dict(zip(view.outputs[0].loops, np.indices(extents), strict=True))
    if length > 1 and size > 1:
        remarks.remark(op, f"vectorized {length} iterations at a time, on tensors in registers")

    def ivs_at(step: Sequence[int]) -> list[Positions]:
        fixed = {loop: np.full(extents, k) for loop, k in zip(reduced, step, strict=True)}
        return [grid[loop] if loop in grid else fixed[loop] for loop in range(view.rank)]

    def places(position: int, ivs: Sequence[Positions]) -> Positions:
        indices = tuple(linalg.evaluate(x, ivs) for x in view.operands[position].map.results)
        return np.broadcast_to(simd.positions(file.shape(operands[position]))[indices], extents)

    def gather(position: int, ivs: Sequence[Positions]) -> ir.Value:
        operand = operands[position]
        if simd.is_scalar(operand.type):
            return simd.splat(operand, length)
        return simd.shuffle(file.vector(operand), places(position, ivs))

    first = ivs_at([0] * len(reduced))
    written = range(len(view.inputs), len(operands))
    totals = [gather(position, first) for position in written]
    for ivs in map(ivs_at, np.ndindex(*steps)):
        arguments = [gather(position, ivs) for position in range(len(view.inputs))]
        totals = simd.on_vectors(view.body, [*arguments, *totals], ivs, length)
    return [
        simd.shuffle(total, np.argsort(places(position, first).ravel(order="F")))
        for position, total in zip(written, totals, strict=True)
    ]


RULES: dict[str, Rule] = {"linalg.generic": _generic, "tensor.generate": _generate}
