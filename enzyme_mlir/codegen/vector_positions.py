"""Run-time positions in the leading dimensions of a vector, which LLVM holds as an array of rows.

MLIR's conversion refuses them or aborts. So select among the rows, each at a static position.
"""

from __future__ import annotations

from collections.abc import Sequence

from mlir import ir

from enzyme_mlir.ir import build, vectors, walk
from enzyme_mlir.ir.build import Extent


def _position(op: ir.Operation, skipped: int) -> list[Extent] | None:
    """Return the position of an insert or an extract, if it picks a row at run time."""
    position = build.join_extents(walk.integers(op, "static_position"), list(op.operands)[skipped:])
    rank = len(vectors.shape(op.operands[skipped - 1].type))
    is_plain = all(isinstance(x, int) for x in position[: rank - 1])
    return None if is_plain or vectors.is_scalable(op) else position


def extract(op: ir.Operation) -> list[ir.Value] | None:
    if (position := _position(op, 1)) is None:
        return None
    part = op.operands[0]
    for index in position:
        part = _row(part, index)
    return [part]


def insert(op: ir.Operation) -> list[ir.Value] | None:
    position = _position(op, 2)
    return None if position is None else [_inserted(op.operands[0], op.operands[1], position)]


def _row(vector: ir.Value, index: Extent) -> ir.Value:
    count, *rest = vectors.shape(vector.type)
    if isinstance(index, int) or not rest:
        return vectors.extract(vector, [index])
    row = vectors.extract(vector, [0])
    for k in range(1, count):
        row = build.select(_is(index, k), vectors.extract(vector, [k]), row)
    return row


def _inserted(part: ir.Value, vector: ir.Value, position: Sequence[Extent]) -> ir.Value:
    (index, *inner), (count, *rest) = position, vectors.shape(vector.type)
    row = _inserted(part, _row(vector, index), inner) if inner else part
    if isinstance(index, int) or not rest:
        return vectors.insert(row, vector, [index])
    for k in range(count):
        chosen = build.select(_is(index, k), row, vectors.extract(vector, [k]))
        vector = vectors.insert(chosen, vector, [k])
    return vector


def _is(index: ir.Value, number: int) -> ir.Value:
    return build.cmpi("eq", index, build.index(number))
