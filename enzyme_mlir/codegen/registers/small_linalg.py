"""`linalg.generic` and `tensor.generate` over small tensors, on vectors.

The body runs on all points of the parallel loops at once. Reduction loops are unrolled in order,
so that sums round as the loops would round them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from mlir import ir

from enzyme_mlir.codegen import generics, simd
from enzyme_mlir.codegen.registers.register_file import RegisterFile, Rule
from enzyme_mlir.codegen.simd import Positions
from enzyme_mlir.ir import walk

_MAX_UNROLLED_OPS = 256


def _generate(op: ir.Operation, file: RegisterFile) -> list[ir.Value] | None:
    if not file.fits(op.result) or not generics.is_scalar_arithmetic(walk.body(op)):
        return None
    extents = file.shape(op.result)
    indices = [simd.index_vector(coordinates) for coordinates in np.indices(extents)]
    (vector,) = generics.on_vectors(walk.body(op), indices, (), math.prod(extents))
    return [simd.shuffle(vector, simd.positions(extents))]


def _generic(op: ir.Operation, file: RegisterFile) -> list[ir.Value] | None:
    (inputs, outputs), body = walk.segments(op), walk.body(op)
    operands, indexing, is_parallel = (
        [*inputs, *outputs],
        generics.maps(op),
        generics.is_parallel(op),
    )
    if not all(file.fits(x) or simd.is_scalar(x.type) for x in operands):
        return None
    iterations = generics.iterations(op, lambda operand, axis: file.shape(operand)[axis])
    parallel = [loop for loop, flag in enumerate(is_parallel) if flag]
    reduced = [loop for loop, flag in enumerate(is_parallel) if not flag]
    orders = [[*map(generics.loop_of, map_.results)] for map_ in indexing[len(inputs) :]]
    steps = [iterations[loop] for loop in reduced]
    if (
        not outputs
        or any(len(order) != len(parallel) or set(order) != set(parallel) for order in orders)
        or (reduced and math.prod(steps) * len(body.operations) > _MAX_UNROLLED_OPS)
        or not generics.is_scalar_arithmetic(body)
    ):
        return None

    # The points of the parallel loops are laid out as the first output is.
    extents = file.shape(outputs[0])
    length = math.prod(extents)
    grid = dict(zip(orders[0], np.indices(extents), strict=True))

    def ivs_at(step: Sequence[int]) -> list[Positions]:
        fixed = {loop: np.full(extents, k) for loop, k in zip(reduced, step, strict=True)}
        return [grid[loop] if loop in grid else fixed[loop] for loop in range(len(is_parallel))]

    def places(position: int, ivs: Sequence[Positions]) -> Positions:
        indices = tuple(generics.evaluate(x, ivs) for x in indexing[position].results)
        return np.broadcast_to(simd.positions(file.shape(operands[position]))[indices], extents)

    def gather(position: int, ivs: Sequence[Positions]) -> ir.Value:
        operand = operands[position]
        if simd.is_scalar(operand.type):
            return simd.splat(operand, length)
        return simd.shuffle(file.vector(operand), places(position, ivs))

    first = ivs_at([0] * len(reduced))
    written = range(len(inputs), len(operands))
    totals = [gather(position, first) for position in written]
    for ivs in map(ivs_at, np.ndindex(*steps)):
        arguments = [gather(position, ivs) for position in range(len(inputs))]
        totals = generics.on_vectors(body, [*arguments, *totals], ivs, length)
    return [
        simd.shuffle(total, np.argsort(places(position, first).ravel(order="F")))
        for position, total in zip(written, totals, strict=True)
    ]


RULES: dict[str, Rule] = {"linalg.generic": _generic, "tensor.generate": _generate}
