"""The arithmetic of sizes and positions."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from mlir import ir

from enzyme_mlir.codegen import simd
from enzyme_mlir.ir import build
from enzyme_mlir.ir.build import Extent


def product(extents: Sequence[Extent]) -> Extent:
    return reduce(simd.multiply, extents, 1)


def unravel(position: ir.Value, extents: Sequence[Extent]) -> list[ir.Value]:
    """Build the indices of a position in row-major order. Neighbours differ in the last."""
    indices = []
    for extent in reversed(extents[1:]):
        indices.append(build.arith("remui", position, extent))
        position = build.arith("divui", position, extent)
    return [position, *reversed(indices)][: len(extents)]
