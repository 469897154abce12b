"""What the ops of `vector` require of their indices. An element that a mask disables is exempt."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from mlir import ir

from enzyme_mlir.analysis.polynomials import MAX, MIN, ZERO, Polynomial, product
from enzyme_mlir.analysis.symbolic import Scope
from enzyme_mlir.codegen.bounds.requirements import ACCESSES, Access, Site, row_major, within
from enzyme_mlir.ir import build, types, vectors, walk


class _Reach(NamedTuple):
    """The least and the greatest offset that is used along each axis, in `scopes`."""

    ends: Sequence[Sequence[Polynomial]]
    scopes: Sequence[Scope] = ()


def _outer_masks(op: ir.Operation) -> list[ir.Value]:
    around = op.block.owner.operation
    return [around.operands[0]] if around.name == "vector.mask" else []


def _indices_like(mask: ir.Value) -> ir.Type:
    return types.with_element(mask.type, types.index())


def _extremes(site: Site, mask: ir.Value, offsets: ir.Value) -> list[Polynomial]:
    ends = []
    for kind, neutral in (("minsi", MAX), ("maxsi", MIN)):
        filler = vectors.broadcast(build.index(neutral), offsets.type)
        ends.append(site.of(vectors.reduce(kind, build.select(mask, offsets, filler))))
    return ends


def _any(site: Site, mask: ir.Value) -> list[Scope]:
    return [site.symbolic.branch(site.of(vectors.reduce("or", mask)))]


def _reach(site: Site, shape: Sequence[int], masks: Sequence[ir.Value]) -> _Reach:
    """Return which positions of a vector of `shape` are enabled."""
    counts, source = site.each(shape), walk.definer(masks[0]) if masks else None
    if source is not None and source.name == "vector.constant_mask":
        counts = site.each(walk.integers(source, "mask_dim_sizes"))
    elif source is not None and source.name == "vector.create_mask":
        given = site.each(source.operands)
        counts = [site.symbolic.apply("minsi", *pair) for pair in zip(given, counts, strict=False)]
    elif masks:
        mask, type_ = masks[0], _indices_like(masks[0])
        grids = (ir.DenseElementsAttr.get(x, type=type_) for x in np.indices(shape, np.int64))
        offsets = [build.value("arith.constant", [], type_, {"value": grid}) for grid in grids]
        return _Reach([_extremes(site, mask, x) for x in offsets], _any(site, mask))
    scopes = [site.when("sgt", count, ZERO) for count in counts]
    return _Reach([(ZERO, count - 1) for count in counts], scopes)


def _block(
    site: Site, base: ir.Value, indices: Sequence[ir.Value], reach: _Reach
) -> Iterator[Access]:
    """The last index of a contiguous buffer may run on into later rows."""
    extents, starts = site.extents(base), site.each(indices)
    ends = [*[(ZERO,)] * len(starts), *reach.ends][len(reach.ends) :]
    places = [[start + end for end in own] for start, own in zip(starts, ends, strict=True)]
    wraps = len(extents) > 1 and (site.op.name in _INDEXED or types.is_contiguous(base.type))
    for axis, extent in enumerate(extents[: -1 if wraps else None]):
        yield from (within(index, extent, axis, reach.scopes) for index in places[axis])
    for end in (0, -1) if wraps else ():
        flat = sum((x[end] * y for x, y in zip(places, row_major(extents), strict=True)), ZERO)
        yield within(flat, product(extents), len(extents) - 1, reach.scopes)


def _moved_shape(vector: ir.Value, base: ir.Value) -> list[int]:
    """Return the shape of `vector` in elements of `base`, which may be vectors themselves."""
    shape = vectors.shape(vector.type)
    return shape[: len(shape) - len(vectors.shape(types.element(base.type)))]


@ACCESSES("vector.load", "vector.store")
def _plain(site: Site) -> Iterator[Access]:
    is_store = site.op.name == "vector.store"
    base, *indices = list(site.op.operands)[is_store:]
    shape = _moved_shape(site.op.operands[0] if is_store else site.op.result, base)
    return _block(site, base, indices, _reach(site, shape, []))


@ACCESSES("vector.maskedload", "vector.maskedstore")
def _masked(site: Site) -> Iterator[Access]:
    base, *indices, mask, vector = site.op.operands
    return _block(site, base, indices, _reach(site, vectors.shape(vector.type), [mask]))


@ACCESSES("vector.expandload", "vector.compressstore")
def _packed(site: Site) -> Iterator[Access]:
    base, *indices, mask, _ = site.op.operands
    ones = build.value("arith.index_castui", [mask], _indices_like(mask))
    count = site.of(vectors.reduce("add", ones))
    return _block(site, base, indices, _Reach([(ZERO, count - 1)], [site.when("sgt", count, ZERO)]))


_INDEXED = ("vector.gather", "vector.scatter")


@ACCESSES(*_INDEXED)
def _indexed(site: Site) -> Iterator[Access]:
    base, *indices, offsets, mask, _ = site.op.operands
    for outer in _outer_masks(site.op):
        mask = build.arith("andi", mask, outer)
    ends = _extremes(site, mask, build.cast_integer(offsets, _indices_like(mask)))
    return _block(site, base, indices, _Reach([ends], _any(site, mask)))


@ACCESSES("vector.transfer_read", "vector.transfer_write")
def _transfer(site: Site) -> Iterator[Access]:
    """Only past the end of an axis that is not marked `in_bounds` is an element left out."""
    is_write, groups = site.op.name == "vector.transfer_write", walk.segments(site.op)
    (base,), indices = groups[is_write : is_write + 2]
    shape = _moved_shape(site.op.operands[0] if is_write else site.op.result, base)
    results = ir.AffineMapAttr(site.op.attributes["permutation_map"]).value.results
    in_bounds = [ir.BoolAttr(x).value for x in ir.ArrayAttr(site.op.attributes["in_bounds"])]
    # A mask has the axes that are not broadcast, in the order that they have in `base`.
    moved = sorted(
        (x.position, k) for k, x in enumerate(results) if isinstance(x, ir.AffineDimExpr)
    )
    masks = [*groups[-1], *_outer_masks(site.op)] if moved else []
    reach = _reach(site, [shape[own] for _, own in moved], masks)
    ends = {axis: own for (axis, _), own in zip(moved, reach.ends, strict=True)}
    clipped = {axis for axis, own in moved if not in_bounds[own]}
    extents, starts = site.extents(base), site.each(indices)
    scopes = [*reach.scopes]
    scopes += [site.when("slt", starts[x] + ends[x][0], extents[x]) for x in sorted(clipped)]
    for axis, (start, extent) in enumerate(zip(starts, extents, strict=True)):
        for end in ends.get(axis, [ZERO])[: 1 if axis in clipped else 2]:
            yield within(start + end, extent, axis, scopes)


@ACCESSES("vector.extract", "vector.insert")
def _position(site: Site) -> Iterator[Access]:
    vector, *dynamic = list(site.op.operands)[site.op.name == "vector.insert" :]
    position = build.join_extents(walk.integers(site.op, "static_position"), dynamic)
    for axis, (index, extent) in enumerate(zip(position, vectors.shape(vector.type), strict=False)):
        if not isinstance(index, int):
            yield within(site.of(index), site.of(extent), axis)
