"""The loads and stores of `vector`, as one access for each element.

That suits a buffer with lanes, whose strides are arbitrary. LLVM joins adjacent accesses again.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from mlir import ir

from enzyme_mlir.ir import buffers, build, types, vectors, walk
from enzyme_mlir.rules.vector_expansions import lowers


class _Place(NamedTuple):
    """Where one cell of a vector lies, and whether to touch it. None means always."""

    indices: list[ir.Value]
    enabled: ir.Value | None = None


def _load(base: ir.Value, indices: Sequence[ir.Value]) -> list[ir.Value]:
    return [buffers.load(base, indices)]


def _store(cell: ir.Value, base: ir.Value, indices: Sequence[ir.Value]) -> list[ir.Value]:
    """Return the new tensor, or nothing for a buffer."""
    if types.is_tensor(base.type):
        return [build.value("tensor.insert", [cell, base, *indices], base.type)]
    build.op("memref.store", [cell, base, *indices])
    return []


def _read(
    op: ir.Operation, places: Sequence[_Place], defaults: Sequence[ir.Value] = ()
) -> list[ir.Value]:
    scalars = []
    for position, (indices, enabled) in enumerate(places):
        load = partial(_load, op.operands[0], indices)
        if enabled is None:
            (cell,) = load()
        else:
            cell = build.if_else(enabled, load, partial(list, [defaults[position]])).result
        scalars += vectors.elements(cell)
    return [vectors.from_elements(scalars, op.result.type)]


def _write(vector: ir.Value, base: ir.Value, places: Sequence[_Place]) -> list[ir.Value]:
    scalars, type_ = vectors.elements(vector), types.cell(base.type)
    step = vectors.size(type_)
    results = [base] if types.is_tensor(base.type) else []
    for position, (indices, enabled) in enumerate(places):
        cell = vectors.from_elements(scalars[position * step : (position + 1) * step], type_)
        store = partial(_store, cell, results[0] if results else base, indices)
        if enabled is None:
            results = store()
        else:
            results = list(build.if_else(enabled, store, partial(list, results)).results)
    return results


def _both(a: ir.Value | None, b: ir.Value | None) -> ir.Value | None:
    if a is None or b is None:
        return b if a is None else a
    return build.arith("andi", a, b)


def _shifted(indices: Sequence[ir.Value], offsets: Sequence[build.Extent]) -> list[ir.Value]:
    """Add `offsets` to the last of `indices`."""
    padded = ([0] * len(indices) + list(offsets))[len(offsets) :]
    return [build.arith("addi", x, offset) for x, offset in zip(indices, padded, strict=True)]


def _cell_positions(vector: ir.Type, base: ir.Value) -> list[tuple[int, ...]]:
    """Return the positions in `vector` of the cells of `base`, which may be vectors themselves."""
    extents = vectors.shape(vector)
    return list(np.ndindex(*extents[: len(extents) - len(vectors.shape(types.cell(base.type)))]))


def _block(
    vector: ir.Type, base: ir.Value, indices: Sequence[ir.Value], mask: ir.Value | None = None
) -> list[_Place]:
    return [
        _Place(_shifted(indices, at), None if mask is None else vectors.extract(mask, at))
        for at in _cell_positions(vector, base)
    ]


@lowers("vector.load")
def _plain_load(op: ir.Operation, _: ir.Value | None) -> list[ir.Value]:
    base, *indices = op.operands
    return _read(op, _block(op.result.type, base, indices))


@lowers("vector.store")
def _plain_store(op: ir.Operation, _: ir.Value | None) -> list[ir.Value]:
    vector, base, *indices = op.operands
    return _write(vector, base, _block(vector.type, base, indices))


def _packed(indices: Sequence[ir.Value], mask: ir.Value) -> list[_Place]:
    """The enabled elements lie one after another."""
    places, count = [], build.index(0)
    for enabled in vectors.elements(mask):
        places.append(_Place(_shifted(indices, [count]), enabled))
        count = build.select(enabled, build.arith("addi", count, 1), count)
    return places


def _indexed(indices: Sequence[ir.Value], offsets: ir.Value, mask: ir.Value) -> list[_Place]:
    return [
        _Place(_shifted(indices, [build.cast_integer(offset, types.index())]), enabled)
        for offset, enabled in zip(vectors.elements(offsets), vectors.elements(mask), strict=True)
    ]


def _masked_places(op: ir.Operation, outer: ir.Value | None) -> list[_Place]:
    """Return the places of an op whose operands are a base, indices, a mask and a vector."""
    base, *indices, mask, vector = op.operands
    mask = mask if outer is None else build.arith("andi", mask, outer)
    if op.name in ("vector.gather", "vector.scatter"):
        return _indexed(indices[:-1], indices[-1], mask)
    if op.name in ("vector.expandload", "vector.compressstore"):
        return _packed(indices, mask)
    return _block(vector.type, base, indices, mask)


@lowers("vector.maskedload", "vector.expandload", "vector.gather")
def _masked_load(op: ir.Operation, mask: ir.Value | None) -> list[ir.Value]:
    return _read(op, _masked_places(op, mask), vectors.elements(op.operands[-1]))


@lowers("vector.maskedstore", "vector.compressstore", "vector.scatter")
def _masked_store(op: ir.Operation, mask: ir.Value | None) -> list[ir.Value]:
    return _write(op.operands[-1], op.operands[0], _masked_places(op, mask))


def _transferred(
    op: ir.Operation,
    vector: ir.Type,
    base: ir.Value,
    indices: list[ir.Value],
    mask: ir.Value | None,
) -> list[_Place]:
    """A mask has the axes that are not broadcast, in the order that they have in `base`."""
    results = ir.AffineMapAttr(op.attributes["permutation_map"]).value.results
    in_bounds = [ir.BoolAttr(x).value for x in ir.ArrayAttr(op.attributes["in_bounds"])]
    axes = sorted(
        (ir.AffineDimExpr(expression).position, own)
        for own, expression in enumerate(results)
        if str(expression) != "0"
    )
    places = []
    for at in _cell_positions(vector, base):
        enabled = None
        if mask is not None:
            enabled = vectors.extract(
                mask, [at[own] for _, own in axes] or [0] * len(vectors.shape(mask.type))
            )
        moved = list(indices)
        for axis, own in axes:
            moved[axis] = build.arith("addi", indices[axis], at[own])
            if not in_bounds[own]:
                inside = build.cmpi("slt", moved[axis], build.index(build.dim(base, axis)))
                enabled = _both(enabled, inside)
        places.append(_Place(moved, enabled))
    return places


@lowers("vector.transfer_read")
def _transfer_read(op: ir.Operation, outer: ir.Value | None) -> list[ir.Value] | None:
    (base,), indices, (padding,), mask = walk.segments(op)
    if types.element(types.cell(base.type)) != types.element(op.result.type):
        return None
    places = _transferred(op, op.result.type, base, indices, mask[0] if mask else outer)
    return _read(op, places, [padding] * len(places))


@lowers("vector.transfer_write")
def _transfer_write(op: ir.Operation, outer: ir.Value | None) -> list[ir.Value] | None:
    (vector,), (base,), indices, mask = walk.segments(op)
    if types.element(types.cell(base.type)) != types.element(vector.type):
        return None
    places = _transferred(op, vector.type, base, indices, mask[0] if mask else outer)
    return _write(vector, base, places)
