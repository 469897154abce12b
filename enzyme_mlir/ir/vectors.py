"""Building ops on vectors of any rank, whose elements are numbered in row-major order."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from mlir import ir
from numpy.typing import NDArray

from enzyme_mlir.ir import build, types

Picks = NDArray[np.int64]
"""For each element of one vector, the number of an element of another."""


def shape(type_: ir.Type) -> list[int]:
    """Return the shape of a vector. A scalar has none."""
    return list(type_.shape) if isinstance(type_, ir.VectorType) else []


def size(type_: ir.Type) -> int:
    return math.prod(shape(type_))


def numbering(type_: ir.Type, start: int = 0) -> Picks:
    """Return the numbers of the elements of a vector or scalar, in its shape."""
    return np.arange(start, start + size(type_)).reshape(shape(type_))


def is_scalable(op: ir.Operation) -> bool:
    """Whether `op` has a vector whose length is known only at run time."""
    kinds = [value.type for value in [*op.operands, *op.results]]
    return any(isinstance(kind, ir.VectorType) and kind.scalable for kind in kinds)


def _line(length: int, like: ir.Value) -> ir.Type:
    return ir.VectorType.get([length], types.element_or_self(like.type))


def broadcast(value: ir.Value, type_: ir.Type) -> ir.Value:
    return value if value.type == type_ else build.value("vector.broadcast", [value], type_)


def reshape(value: ir.Value, type_: ir.Type) -> ir.Value:
    """Convert between types with equally many elements, either of which may be a scalar."""
    if not isinstance(value.type, ir.VectorType) or value.type == type_:
        return broadcast(value, type_)
    if not isinstance(type_, ir.VectorType):
        return extract(value, [0] * len(shape(value.type)))
    return build.value("vector.shape_cast", [value], type_)


def flatten(value: ir.Value) -> ir.Value:
    return reshape(value, _line(size(value.type), value))


def extract(vector: ir.Value, position: Sequence[build.Extent]) -> ir.Value:
    """Return the element at `position`, or the smaller vector if that leaves out dimensions."""
    static, dynamic = build.split_extents(position)
    type_, rest = types.element_or_self(vector.type), shape(vector.type)[len(position) :]
    attributes = {"static_position": build.i64s(static)}
    type_ = ir.VectorType.get(rest, type_) if rest else type_
    return build.value("vector.extract", [vector, *dynamic], type_, attributes)


def insert(part: ir.Value, vector: ir.Value, position: Sequence[build.Extent]) -> ir.Value:
    static, dynamic = build.split_extents(position)
    attributes = {"static_position": build.i64s(static)}
    return build.value("vector.insert", [part, vector, *dynamic], vector.type, attributes)


def elements(value: ir.Value) -> list[ir.Value]:
    if not isinstance(value.type, ir.VectorType):
        return [value]
    return [extract(value, position) for position in np.ndindex(*shape(value.type))]


def from_elements(scalars: Sequence[ir.Value], type_: ir.Type) -> ir.Value:
    if len(scalars) == 1:
        return broadcast(scalars[0], type_)
    return reshape(
        build.value("vector.from_elements", scalars, _line(len(scalars), scalars[0])), type_
    )


def pick(value: ir.Value, picks: Picks, other: ir.Value | None = None) -> ir.Value:
    """Return a flat vector of the elements at `picks` in `value` followed by `other`."""
    first, mask = flatten(value), picks.ravel().tolist()
    operands = [first, first if other is None else flatten(other)]
    return build.value(
        "vector.shuffle", operands, _line(len(mask), value), {"mask": build.i64s(mask)}
    )


def reduce(
    kind: str,
    vector: ir.Value,
    start: ir.Value | None = None,
    flags: build.Attributes | None = None,
) -> ir.Value:
    """Build a `vector.reduction` of all the elements of `vector`."""
    operands = [flatten(vector)] if start is None else [flatten(vector), start]
    attributes = {"kind": ir.Attribute.parse(f"#vector.kind<{kind}>"), **(flags or {})}
    return build.value("vector.reduction", operands, types.element_or_self(vector.type), attributes)


def kind_of(op: ir.Operation) -> str:
    """Return how a reduction, scan or product combines elements, such as "add" or "maximumf"."""
    return str(op.attributes["kind"]).removeprefix("#vector.kind<").removesuffix(">")
