"""The arithmetic of sizes and positions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce

from mlir import ir

from enzyme_mlir.backends.cpu import cells
from enzyme_mlir.ir import build, types
from enzyme_mlir.ir.build import Extent


def cell_bytes(cell: ir.Type) -> int:
    """Return the distance between two cells in a buffer."""
    if isinstance(cell, ir.MemRefType):
        return 8 * (3 + 2 * cell.rank)
    rows, size = 1, types.byte_size(types.element(cell)) or 8
    if isinstance(cell, ir.VectorType) and cell.shape:
        rows, size = math.prod(cell.shape[:-1]), size * cell.shape[-1]
    return rows << (size - 1).bit_length()


def product(extents: Sequence[Extent]) -> Extent:
    return reduce(cells.multiply, extents, 1)


def unravel(position: ir.Value, extents: Sequence[Extent]) -> list[ir.Value]:
    """Build the indices of a position in row-major order. Neighbours differ in the last."""
    indices = []
    for extent in reversed(extents[1:]):
        indices.append(build.arith("remui", position, extent))
        position = build.arith("divui", position, extent)
    return [position, *reversed(indices)][: len(extents)]
