"""The loads and stores of `vector`, as one access for each element.

That suits a buffer with lanes, whose strides are arbitrary. LLVM joins adjacent accesses again.

But for a transfer, an access that runs past the end of a row goes on in row-major order. MLIR's
definitions leave that open, and its vectorizer and its folding of reshapes rely on it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from mlir import ir

from enzyme_mlir.analysis import joins
from enzyme_mlir.analysis.calls import Symbols
from enzyme_mlir.analysis.indices import Sum
from enzyme_mlir.autodiff import registry
from enzyme_mlir.autodiff.expansions.vector_expansions import lowers
from enzyme_mlir.ir import buffers, build, rewrite, types, vectors, walk


class _Place(NamedTuple):
    """Where one element of a vector lies, and the conditions for touching it."""

    indices: list[ir.Value]
    conditions: Sequence[ir.Value] = ()
    wraps: bool = False
    """Whether the last index may lie outside its row."""

    def within(self, base: ir.Value) -> list[ir.Value]:
        """Build indices that are each in range, if the element is in `base` at all."""
        if not self.wraps:
            return self.indices
        (flat, *rest), extents = self.indices, build.dims(base)[1:]
        for index, extent in zip(rest, extents, strict=True):
            flat = build.arith("addi", build.arith("muli", flat, extent), index)
        inner: list[ir.Value] = []
        for extent in reversed(extents):
            inner.insert(0, build.arith("remui", flat, extent))
            flat = build.arith("divui", flat, extent)
        return [flat, *inner]

    def access(
        self, base: ir.Value, element: ir.Value | None, otherwise: Sequence[ir.Value]
    ) -> list[ir.Value]:
        """Build a store of `element`, or without one a load. Return its results."""

        def run() -> list[ir.Value]:
            at = self.within(base)
            return [buffers.load(base, at)] if element is None else buffers.store(element, base, at)

        if not self.conditions:
            return run()
        return list(build.if_else(build.all_of(self.conditions), run, lambda: otherwise).results)


def _read(
    base: ir.Value, type_: ir.Type, places: Sequence[_Place], defaults: Sequence[ir.Value] = ()
) -> list[ir.Value]:
    scalars = []
    for position, place in enumerate(places):
        (element,) = place.access(base, None, defaults[position : position + 1])
        scalars += vectors.elements(element)
    return [vectors.from_elements(scalars, type_)]


def _write(vector: ir.Value, base: ir.Value, places: Sequence[_Place]) -> list[ir.Value]:
    scalars, type_ = vectors.elements(vector), types.element(base.type)
    step = vectors.size(type_)
    results = [base] if types.is_tensor(base.type) else []
    for position, place in enumerate(places):
        element = vectors.from_elements(scalars[position * step : (position + 1) * step], type_)
        results = place.access(results[0] if results else base, element, results)
    return results


def _shifted(indices: Sequence[ir.Value], offsets: Sequence[build.Extent]) -> list[ir.Value]:
    """Add `offsets` to the last of `indices`."""
    padded = ([0] * len(indices) + list(offsets))[len(offsets) :]
    return [build.arith("addi", x, offset) for x, offset in zip(indices, padded, strict=True)]


def _element_positions(vector: ir.Type, base: ir.Value) -> list[tuple[int, ...]]:
    """Return the positions in `vector` of the elements of `base`, which may be vectors too."""
    extents = vectors.shape(vector)
    return list(np.ndindex(*extents[: len(extents) - len(vectors.shape(types.element(base.type)))]))


def _block(
    vector: ir.Type, base: ir.Value, indices: Sequence[ir.Value], mask: ir.Value | None = None
) -> list[_Place]:
    return [
        _Place(_shifted(indices, at), [] if mask is None else [vectors.extract(mask, at)])
        for at in _element_positions(vector, base)
    ]


def _interval(index: ir.Value) -> tuple[float, float]:
    """Return the least and the most that a sum of constants and induction variables can be."""
    total = Sum.of(index)
    least = most = total.constant
    for value, factor in total.terms:
        loop = walk.block_of(value).owner.operation
        if loop.name != "scf.for" or value != walk.body(loop).arguments[0]:
            return -math.inf, math.inf
        lower, upper, step = map(walk.constant_int, joins.controls(loop))
        if lower is None or upper is None or not step or lower >= upper:
            return -math.inf, math.inf
        ends = factor * lower, factor * range(lower, upper, step)[-1]
        least, most = least + min(ends), most + max(ends)
    return least, most


def _along_rows(
    access: Callable[[Sequence[_Place]], list[ir.Value]], base: ir.Value, places: list[_Place]
) -> list[ir.Value]:
    """Build an access to places in ascending order. Only one that leaves its row divides."""
    if (rank := len(places[0].indices)) < 2:
        return access(places)
    first, last, extent = places[0].indices[-1], places[-1].indices[-1], build.dim(base, rank - 1)
    if isinstance(extent, int) and _interval(first)[0] >= 0 and _interval(last)[1] < extent:
        return access(places)
    wrapping = [place._replace(wraps=True) for place in places]
    fits = build.all_of(build.cmpi("ult", x, extent) for x in (first, last))
    return list(build.if_else(fits, partial(access, places), partial(access, wrapping)).results)


@lowers("vector.load")
def _plain_load(op: ir.Operation, _: ir.Value | None) -> list[ir.Value]:
    base, *indices = op.operands
    type_ = op.result.type
    return _along_rows(partial(_read, base, type_), base, _block(type_, base, indices))


@lowers("vector.store")
def _plain_store(op: ir.Operation, _: ir.Value | None) -> list[ir.Value]:
    vector, base, *indices = op.operands
    return _along_rows(partial(_write, vector, base), base, _block(vector.type, base, indices))


def _packed(indices: Sequence[ir.Value], mask: ir.Value) -> list[_Place]:
    """The enabled elements lie one after another."""
    places, count = [], build.index(0)
    for enabled in vectors.elements(mask):
        places.append(_Place(_shifted(indices, [count]), [enabled]))
        count = build.select(enabled, build.arith("addi", count, 1), count)
    return places


def _indexed(indices: Sequence[ir.Value], offsets: ir.Value, mask: ir.Value) -> list[_Place]:
    return [
        _Place(
            _shifted(indices, [build.cast_integer(offset, types.index())]), [enabled], wraps=True
        )
        for offset, enabled in zip(vectors.elements(offsets), vectors.elements(mask), strict=True)
    ]


def _masked(
    access: Callable[[Sequence[_Place]], list[ir.Value]], op: ir.Operation, outer: ir.Value | None
) -> list[ir.Value]:
    """Build the access of an op whose operands are a base, indices, a mask and a vector."""
    base, *indices, mask, vector = op.operands
    mask = mask if outer is None else build.arith("andi", mask, outer)
    if op.name in ("vector.gather", "vector.scatter"):
        return access(_indexed(indices[:-1], indices[-1], mask))
    if op.name in ("vector.expandload", "vector.compressstore"):
        return _along_rows(access, base, _packed(indices, mask))
    return _along_rows(access, base, _block(vector.type, base, indices, mask))


@lowers("vector.maskedload", "vector.expandload", "vector.gather")
def _masked_load(op: ir.Operation, mask: ir.Value | None) -> list[ir.Value]:
    defaults = vectors.elements(op.operands[-1])
    return _masked(partial(_read, op.operands[0], op.result.type, defaults=defaults), op, mask)


@lowers("vector.maskedstore", "vector.compressstore", "vector.scatter")
def _masked_store(op: ir.Operation, mask: ir.Value | None) -> list[ir.Value]:
    return _masked(partial(_write, op.operands[-1], op.operands[0]), op, mask)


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
    for at in _element_positions(vector, base):
        moved, conditions = list(indices), []
        if mask is not None:
            position = [at[own] for _, own in axes] or [0] * len(vectors.shape(mask.type))
            conditions.append(vectors.extract(mask, position))
        for axis, own in axes:
            moved[axis] = build.arith("addi", indices[axis], at[own])
            if not in_bounds[own]:
                conditions.append(build.cmpi("slt", moved[axis], build.dim(base, axis)))
        places.append(_Place(moved, conditions))
    return places


@lowers("vector.transfer_read")
def _transfer_read(op: ir.Operation, outer: ir.Value | None) -> list[ir.Value] | None:
    (base,), indices, (padding,), mask = walk.segments(op)
    if types.element_or_self(types.element(base.type)) != types.element_or_self(op.result.type):
        return None
    places = _transferred(op, op.result.type, base, indices, mask[0] if mask else outer)
    return _read(base, op.result.type, places, [padding] * len(places))


@lowers("vector.transfer_write")
def _transfer_write(op: ir.Operation, outer: ir.Value | None) -> list[ir.Value] | None:
    (vector,), (base,), indices, mask = walk.segments(op)
    if types.element_or_self(types.element(base.type)) != types.element_or_self(vector.type):
        return None
    places = _transferred(op, vector.type, base, indices, mask[0] if mask else outer)
    return _write(vector, base, places)


@registry.replacement("ub.poison")
def _padding(op: ir.Operation) -> list[ir.Value] | None:
    """The vectorizer pads with poison, which times a zero adjoint would poison its neighbour's."""
    type_ = op.result.type
    is_float = isinstance(types.element_or_self(type_), ir.FloatType) and not types.is_handle(type_)
    return [build.constant(0, type_)] if is_float and not types.is_dynamic(type_) else None


@registry.expansion("vector.type_cast")
def _type_cast(_: Symbols, op: ir.Operation) -> bool:
    """Have each load and store through the cast go to the buffer behind it."""
    source = op.operands[0]
    users = walk.users(op.result)
    if not all(x.name in ("memref.load", "memref.store") for x in users):
        return False
    if any(x.name == "memref.store" and x.operands[0] == op.result for x in users):
        return False
    for user in users:
        stored = user.operands[0] if user.name == "memref.store" else None
        indices = list(user.operands)[1 if stored is None else 2 :]
        with build.before(user):
            rewrite.replace(user, _access_behind(source, indices, stored, op.result.type))
    op.erase()
    return True


def _access_behind(
    source: ir.Value, indices: list[ir.Value], stored: ir.Value | None, cast: ir.Type
) -> list[ir.Value]:
    """Build a load or a store at `indices` in the dimensions of `source`, then of its elements."""
    rank, element = len(types.shape(source.type)), types.element(cast)
    if len(indices) <= rank:
        indices = indices + [build.index(0)] * (rank - len(indices))
        places = _block(element, source, indices)
        return _read(source, element, places) if stored is None else _write(stored, source, places)
    whole = buffers.load(source, indices[:rank])
    if stored is None:
        return [vectors.extract(whole, indices[rank:])]
    buffers.write(vectors.insert(stored, whole, indices[rank:]), source, indices[:rank])
    return []
