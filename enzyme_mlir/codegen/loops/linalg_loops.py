"""What a generic on buffers must be like to run on vectors, and where its elements lie."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.codegen import simd
from enzyme_mlir.ir import buffers, build, linalg, types, walk
from enzyme_mlir.ir.build import Extent
from enzyme_mlir.ir.linalg import Generic, Operand

Ivs = Mapping[int, ir.Value]
"""The induction variables of some loops of a generic."""


def is_vectorizable(op: Generic) -> bool:
    """Whether `op` does harmless arithmetic on buffers of plain numbers, at linear indices."""
    body = walk.ops(op.body)[:-1]
    return (
        all(types.is_strided(x.type) and simd.is_packed(x.type) for x, _ in op.operands)
        and not any("div" in str(x.map) or "mod" in str(x.map) for x in op.operands)
        and simd.is_scalar_arithmetic(op.body)
        and all(x.name == "linalg.index" or behaviour.is_speculatable(x) for x in body)
    )


def coefficients(map_: ir.AffineMap) -> list[list[int]]:
    """Return for each index of a linear map its factor for each loop, and then its constant."""
    points = list(np.eye(map_.n_dims, map_.n_dims + 1, dtype=np.int64))
    values = [np.broadcast_to(linalg.evaluate(x, points), len(points) + 1) for x in map_.results]
    return [[*(row[:-1] - row[-1]).tolist(), int(row[-1])] for row in values]


def static_stride(operand: Operand, loop: int) -> int:
    """Return how many elements a step of `loop` moves in a buffer, which may be `DYNAMIC`."""
    factors = (row[loop] for row in coefficients(operand.map))
    terms = list(map(types.times, factors, types.layout(operand.value.type).strides))
    return types.DYNAMIC if types.DYNAMIC in terms else sum(terms)


@dataclass(frozen=True)
class Access:
    """An operand as a flat buffer, with an offset and a stride for each loop."""

    memory: ir.Value
    offset: Extent
    strides: list[Extent]

    @staticmethod
    def of(operand: Operand) -> Access:
        whole = simd.Elements.of(operand.value)
        sums: list[Extent] = [*[0] * operand.map.n_dims, whole.offset]
        for row, stride in zip(coefficients(operand.map), whole.strides, strict=True):
            sums = [build.add(x, build.multiply(k, stride)) for x, k in zip(sums, row, strict=True)]
        return Access(whole.memory, sums[-1], sums[:-1])

    def has_stride(self, loop: int, wanted: int) -> bool:
        return isinstance(stride := self.strides[loop], int) and stride == wanted

    def depends_on(self, loops: Iterable[int]) -> bool:
        return not all(self.has_stride(loop, 0) for loop in loops)

    def index(self, ivs: Mapping[int, Extent]) -> ir.Value:
        """Build where in `memory` an element lies."""
        offset = self.offset
        for loop, iv in ivs.items():
            offset = build.add(offset, build.multiply(iv, self.strides[loop]))
        return build.index(offset)

    def load(self, ivs: Ivs) -> ir.Value:
        return buffers.load(self.memory, [self.index(ivs)])

    def store(self, value: ir.Value, ivs: Ivs) -> None:
        """Store an element, or a vector of adjacent ones."""
        write = simd.store if isinstance(value.type, ir.VectorType) else buffers.write
        write(value, self.memory, [self.index(ivs)])
