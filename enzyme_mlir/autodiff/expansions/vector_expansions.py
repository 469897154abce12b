"""The ops of `vector` that compute, as shuffles and elementwise arithmetic.

Elements are combined one after another, the accumulator first. So a tie goes to the first of them,
and the derivative of a product divides by nothing.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
from mlir import ir

from enzyme_mlir.analysis.reductions import of_vector_kind
from enzyme_mlir.autodiff import registry
from enzyme_mlir.autodiff.algebra import Algebra
from enzyme_mlir.ir import build, types, vectors, walk
from enzyme_mlir.ir.vectors import Picks

Lowering = Callable[[ir.Operation, ir.Value | None], Sequence[ir.Value] | None]
"""Takes an op and the mask of a `vector.mask` around it. Builds its results, or returns None."""

_LOWERINGS: dict[str, Lowering] = {}


def lowers(*names: str) -> Callable[[Lowering], Lowering]:
    """Add the expansion of some ops, which also serves where `vector.mask` holds one."""

    def add(lowering: Lowering) -> Lowering:
        _LOWERINGS.update(dict.fromkeys(names, lowering))
        registry.replacement(*names)(_unmasked)
        return lowering

    return add


def _unmasked(op: ir.Operation) -> Sequence[ir.Value] | None:
    if vectors.is_scalable(op) or op.block.owner.name == "vector.mask":
        return None
    return _LOWERINGS[op.name](op, None)


@registry.replacement("vector.mask")
def _mask(op: ir.Operation) -> Sequence[ir.Value] | None:
    mask, *passthrough = op.operands
    inner = walk.ops(walk.body(op))[0]
    if inner.name not in _LOWERINGS or vectors.is_scalable(inner):
        return None
    values = _LOWERINGS[inner.name](inner, mask)
    return [build.select(mask, values[0], passthrough[0])] if values and passthrough else values


def _is_float(value: ir.Value) -> bool:
    return isinstance(types.element_or_self(value.type), ir.FloatType)


def _neutral(op: ir.Operation) -> float:
    return of_vector_kind(vectors.kind_of(op), op.result.type).neutral


def _masked(value: ir.Value, mask: ir.Value | None, otherwise: float) -> ir.Value:
    if mask is None:
        return value
    mask = vectors.reshape(mask, types.with_element(value.type, types.integer(1)))
    return build.select(mask, value, build.constant(otherwise, value.type))


def _combine(
    kind: str, a: ir.Value, b: ir.Value, flags: build.Attributes | None = None
) -> ir.Value:
    return build.value(of_vector_kind(kind, a.type).name, [a, b], attributes=flags)


def _rows(numbers: Picks, reduced: Sequence[int]) -> Picks:
    """Arrange `numbers` with a row for each position in the `reduced` axes."""
    moved = np.moveaxis(numbers, sorted(reduced), range(len(reduced)))
    return moved.reshape(math.prod(moved.shape[: len(reduced)]), -1)


def _fold(kind: str, start: ir.Value, source: ir.Value, rows: Picks) -> ir.Value:
    """Combine `start` with the elements of `source` that each of `rows` picks."""
    if rows.shape[1] == 1:
        first = vectors.reshape(start, types.element_or_self(start.type))
        return vectors.reshape(vectors.reduce(kind, vectors.pick(source, rows), first), start.type)
    total, source = vectors.flatten(start), vectors.flatten(source)
    for row in rows:
        total = _combine(kind, total, vectors.pick(source, row))
    return vectors.reshape(total, start.type)


@lowers("vector.fma")
def _fma(op: ir.Operation, _: ir.Value | None) -> list[ir.Value]:
    return [build.value("math.fma", list(op.operands))]


@lowers("vector.reduction")
def _reduction(op: ir.Operation, mask: ir.Value | None) -> list[ir.Value] | None:
    (source, *start), kind = op.operands, vectors.kind_of(op)
    if not _is_float(source) or (kind == "add" and mask is None):
        return None
    source, flags = _masked(source, mask, _neutral(op)), {"fastmath": op.attributes["fastmath"]}
    if kind == "add":
        return [vectors.reduce(kind, source, next(iter(start), None), flags)]
    terms = [*start, *vectors.elements(source)]
    return [functools.reduce(lambda a, b: _combine(kind, a, b, flags), terms)]


@lowers("vector.multi_reduction")
def _multi_reduction(op: ir.Operation, mask: ir.Value | None) -> list[ir.Value] | None:
    (source, start), kind = op.operands, vectors.kind_of(op)
    if not _is_float(source):
        return None
    rows = _rows(vectors.numbering(source.type), walk.integers(op, "reduction_dims"))
    return [_fold(kind, start, _masked(source, mask, _neutral(op)), rows)]


def _products(op: ir.Operation, picks: Sequence[Picks], mask: ir.Value | None) -> ir.Value:
    """Multiply the elements that `picks` names in the first two operands, in the result's type."""
    type_ = ir.VectorType.get([picks[0].size], types.element_or_self(op.result.type))
    like = build.constant(0, type_)
    left, right = (
        _masked(Algebra().convert(vectors.pick(operand, picked), like), mask, 0)
        for operand, picked in zip(op.operands, picks, strict=False)
    )
    return _masked(_combine("mul", left, right), mask, _neutral(op))


@lowers("vector.outerproduct")
def _outerproduct(op: ir.Operation, mask: ir.Value | None) -> list[ir.Value] | None:
    if not _is_float(op.result):
        return None
    left, right, *start = op.operands
    picks = np.indices([vectors.size(left.type), vectors.size(right.type)])
    products = vectors.reshape(_products(op, list(picks), mask), op.result.type)
    kind = vectors.kind_of(op)
    if start and kind == "add" and mask is None:
        factors = [vectors.pick(x, picked) for x, picked in zip((left, right), picks, strict=True)]
        factors = [vectors.reshape(x, products.type) for x in factors]
        return [build.value("math.fma", factors + start)]
    return [_combine(kind, start[0], products) if start else products]


@lowers("vector.contract")
def _contract(op: ir.Operation, mask: ir.Value | None) -> list[ir.Value] | None:
    if not _is_float(op.result):
        return None
    maps = [ir.AffineMapAttr(x).value for x in ir.ArrayAttr(op.attributes["indexing_maps"])]
    axes = [[ir.AffineDimExpr(x).position for x in map_.results] for map_ in maps]
    extents: dict[int, int] = {}
    for operand, used in zip(op.operands, axes, strict=True):
        extents.update(zip(used, vectors.shape(operand.type), strict=True))
    points = np.indices([extents[axis] for axis in sorted(extents)])
    left, right, targets = (
        np.broadcast_to(vectors.numbering(operand.type)[tuple(points[used])], points[0].shape)
        for operand, used in zip(op.operands, axes, strict=True)
    )
    start = op.operands[2]
    rows = np.argsort(targets.ravel(), kind="stable").reshape(vectors.size(start.type), -1).T
    return [_fold(vectors.kind_of(op), start, _products(op, [left, right], mask), rows)]


@lowers("vector.scan")
def _scan(op: ir.Operation, _: ir.Value | None) -> list[ir.Value]:
    """An inclusive scan ignores its initial value. The second result is the scan's last slice."""
    (source, initial), kind = op.operands, vectors.kind_of(op)
    axis = ir.IntegerAttr(op.attributes["reduction_dim"]).value
    rows = _rows(vectors.numbering(source.type), [axis])
    terms = [vectors.pick(source, row) for row in rows]
    if not ir.BoolAttr(op.attributes["inclusive"]).value:
        terms = [vectors.flatten(initial), *terms[:-1]]
    totals = terms[:1]
    for term in terms[1:]:
        totals.append(_combine(kind, totals[-1], term))
    scalars = [scalar for total in totals for scalar in vectors.elements(total)]
    scanned = vectors.from_elements([scalars[i] for i in np.argsort(rows.ravel())], source.type)
    return [scanned, vectors.reshape(totals[-1], initial.type)]
