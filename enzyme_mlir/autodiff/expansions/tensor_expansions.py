"""The ops of `tensor` that are several slices, reshapes or accesses, in terms of those."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.autodiff import registry
from enzyme_mlir.autodiff.expansions.scf_expansions import parallel_nest
from enzyme_mlir.ir import buffers, build, linalg, rewrite, types, walk
from enzyme_mlir.ir.build import Extent


def tabulate(
    extents: Sequence[Extent], element: ir.Type, function: Callable[[list[ir.Value]], ir.Value]
) -> ir.Value:
    """Build a tensor whose elements are a function of their indices."""
    output, loops = build.empty(extents, element), range(len(extents))
    return linalg.elementwise([], output, lambda _: function([*map(linalg.iv, loops)])).result


def load_or(
    source: ir.Value,
    place: Sequence[ir.Value],
    extents: Mapping[int, Extent],
    otherwise: Callable[[], Sequence[ir.Value]],
) -> ir.Value:
    """Build the element of `source` at `place`, unless that lies beyond the extent of an axis."""
    inside = build.all_of(build.cmpi("ult", place[axis], n) for axis, n in extents.items())
    return build.if_else(inside, lambda: [buffers.load(source, place)], otherwise).result


def _tabulate_result(
    op: ir.Operation, extents: Sequence[Extent], function: Callable[[list[ir.Value]], ir.Value]
) -> list[ir.Value]:
    return [
        buffers.cast(tabulate(extents, types.element(op.result.type), function), op.result.type)
    ]


@registry.replacement("tensor.generate")
def _generate(op: ir.Operation) -> list[ir.Value]:
    type_, body = op.result.type, walk.body(op)
    extents = build.join_extents(types.shape(type_), list(op.operands))
    return _tabulate_result(op, extents, lambda at: rewrite.move_block(body, at)[0])


@registry.replacement("tensor.pad")
def _pad(op: ir.Operation) -> list[ir.Value]:
    (source,), *dynamic = walk.segments(op)
    low = build.join_extents(walk.integers(op, "static_low"), dynamic[0])
    high = build.join_extents(walk.integers(op, "static_high"), dynamic[1])
    sizes, type_, body = build.dims(source), op.result.type, walk.body(op)
    extents = [
        build.index(build.add(build.add(*margins), size)) if known == types.DYNAMIC else known
        for known, size, *margins in zip(types.shape(type_), sizes, low, high, strict=True)
    ]

    def element(indices: list[ir.Value]) -> ir.Value:
        """The body need not be valid, nor have a finite derivative, where the source lies."""
        inner = [build.arith("subi", *pair) for pair in zip(indices, low, strict=True)]
        margin = partial(rewrite.move_block, body, indices)
        return load_or(source, inner, dict(enumerate(sizes)), margin)

    if any(map(walk.is_used, body.arguments)) or not behaviour.is_pure(op):
        return _tabulate_result(op, extents, element)
    filled = build.splat(rewrite.clone_block(body, list(body.arguments))[0], extents)
    part = buffers.Slice(low, sizes, [1] * len(sizes))
    return [part.apply("tensor.insert_slice", [source, filled], type_)]


def _indexed_place(
    indices: ir.Value, axes: Sequence[int], whole: ir.Value, at: Sequence[ir.Value]
) -> list[ir.Value]:
    """Return where in `whole` lies the element `at` of what is gathered from or scattered to it."""
    count, rank = len(types.shape(indices.type)) - 1, len(types.shape(whole.type))
    entry, place = at[:count], list(at[count:])
    keeps_unit_axes = len(place) == rank
    for position, axis in enumerate(axes):
        index = build.cast_integer(buffers.load(indices, [*entry, position]), types.index())
        place[axis : axis + keeps_unit_axes] = [index]
    return place


@registry.replacement("tensor.gather")
def _gather(op: ir.Operation) -> list[ir.Value]:
    source, indices = op.operands
    axes, type_ = walk.integers(op, "gather_dims"), op.result.type
    entries, sizes = build.dims(indices)[:-1], build.dims(source)
    keeps_unit_axes = len(types.shape(type_)) == len(entries) + len(sizes)
    for axis in reversed(axes):
        sizes[axis : axis + 1] = [1] * keeps_unit_axes

    def element(at: list[ir.Value]) -> ir.Value:
        return buffers.load(source, _indexed_place(indices, axes, source, at))

    return _tabulate_result(op, entries + sizes, element)


@registry.replacement("tensor.scatter")
def _scatter(op: ir.Operation) -> list[ir.Value]:
    source, target, indices = op.operands
    axes = walk.integers(op, "scatter_dims")

    def body(at: list[ir.Value], carries: list[ir.Value]) -> list[ir.Value]:
        place = _indexed_place(indices, axes, target, at)
        return buffers.store(buffers.load(source, at), carries[0], place)

    return parallel_nest([(0, extent, 1) for extent in build.dims(source)], [target], body)
