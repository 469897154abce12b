"""What each op on buffers and tensors requires of its indices and of the shapes of its operands."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from mlir import ir

from enzyme_mlir.analysis import behaviour, shapes
from enzyme_mlir.analysis.polynomials import MAX, ONE, ZERO, Polynomial, product
from enzyme_mlir.analysis.symbolic import MAX_EXTENT, Loop, Scope, Symbolic
from enzyme_mlir.autodiff.registry import Table
from enzyme_mlir.ir import buffers, build, linalg, types, vectors, walk
from enzyme_mlir.ir.addresses import layout_of
from enzyme_mlir.ir.buffers import Slice


@dataclass(frozen=True)
class Access:
    """`0 <= index < extent` must hold, throughout the loops and conditions of the op's own."""

    index: Polynomial
    extent: Polynomial
    problem: str
    """Completes a message that starts with the name of the op."""
    scopes: Sequence[Scope] = ()

    @property
    def is_equation(self) -> bool:
        return self.extent == ONE and not self.scopes


@dataclass(frozen=True)
class Site:
    """An op that lies in `depth` scopes. What it needs built goes before it."""

    op: ir.Operation
    symbolic: Symbolic
    depth: int

    def of(self, value: build.Extent) -> Polynomial:
        return self.symbolic.of(value)

    def each(self, values: Iterable[build.Extent]) -> list[Polynomial]:
        return list(map(self.symbolic.of, values))

    def extents(self, shaped: ir.Value) -> list[Polynomial]:
        return self.symbolic.extents(shaped)

    def loop(self, count: Polynomial) -> tuple[Polynomial, Loop]:
        loop = self.symbolic.loop(self.depth, ZERO, count, ONE)
        return Polynomial.of(loop.iv), loop

    def when(self, predicate: str, a: Polynomial, b: Polynomial) -> Scope:
        return self.symbolic.branch(self.symbolic.apply(predicate, a, b))


ACCESSES: Table[Callable[[Site], Iterable[Access]]] = Table()
"""By op name, or as `dialect.*`."""

_SHAPES = "is out of bounds: its operands differ in shape"


def within(
    index: Polynomial, extent: Polynomial, axis: int, scopes: Sequence[Scope] = ()
) -> Access:
    return Access(index, extent, f"is out of bounds in dimension {axis}", scopes)


def equal(
    a: Polynomial, b: Polynomial, problem: str = _SHAPES, scopes: Sequence[Scope] = ()
) -> Access:
    return Access(a - b, ONE, problem, scopes)


def _sizes(sizes: Iterable[Polynomial]) -> Iterator[Access]:
    return (Access(size, Polynomial.of(MAX), "has a negative size") for size in sizes)


def _fits_type(site: Site, extents: Sequence[Polynomial], type_: ir.Type) -> Iterator[Access]:
    for extent, static in zip(extents, types.shape(type_), strict=True):
        if static != types.DYNAMIC:
            problem = f"is out of bounds: the shape is not that of {type_}"
            yield equal(extent, site.of(static), problem)


_BUFFER_OF = {
    **dict.fromkeys(("memref.load", "tensor.extract", "enzyme.read"), 0),
    **dict.fromkeys(("memref.store", "tensor.insert", "enzyme.write"), 1),
    **{"memref.generic_atomic_rmw": 0, "memref.atomic_rmw": 1, "enzyme.atomic_rmw": 1},
}
"""The position of the operand that is accessed. The indices of its last dimensions follow."""


@ACCESSES(*_BUFFER_OF)
def _element(site: Site) -> Iterator[Access]:
    shaped, *indices = list(site.op.operands)[_BUFFER_OF[site.op.name] :]
    extents = site.extents(shaped)
    for axis, index in enumerate(indices, len(extents) - len(indices)):
        yield within(site.of(index), extents[axis], axis)
    if site.op.name == "enzyme.write":
        yield from map(equal, site.extents(site.op.operands[0]), extents)


@ACCESSES("memref.dim", "tensor.dim")
def _dim(site: Site) -> Iterator[Access]:
    shaped, axis = site.op.operands
    yield Access(site.of(axis), _rank(site, shaped), "is out of bounds: there is no such dimension")


def _rank(site: Site, shaped: ir.Value) -> Polynomial:
    if not types.is_unranked(shaped.type):
        return site.of(len(types.shape(shaped.type)))
    name = "memref.rank" if types.is_handle(shaped.type) else "tensor.rank"
    return site.of(build.value(name, [shaped], types.index()))


@ACCESSES(*shapes.SLICES, "tensor.insert_slice", "tensor.parallel_insert_slice")
def _slice(site: Site) -> Iterator[Access]:
    is_insertion = site.op.name not in shapes.SLICES
    part, whole = Slice.of(site.op), site.op.operands[is_insertion]
    sizes = site.each(part.sizes)
    yield from _sizes(sizes)
    for axis, extent in enumerate(site.extents(whole)):
        position, loop = site.loop(sizes[axis])
        index = site.of(part.offsets[axis]) + site.of(part.strides[axis]) * position
        yield within(index, extent, axis, [loop])
    if is_insertion:
        # Only static sizes of 1 may be dropped.
        source = site.op.operands[0]
        pairs = zip(site.extents(source), types.shape(source.type), strict=True)
        dynamic = [extent for extent, static in pairs if static == types.DYNAMIC]
        yield from map(equal, dynamic, site.each(walk.segments(site.op)[-2]))


@ACCESSES("arith.*", "math.*", "memref.copy", "tensor.bitcast", "linalg.softmax")
@ACCESSES("bufferization.materialize_in_destination")
def _elementwise(site: Site) -> Iterator[Access]:
    operands = list(site.op.operands)
    if not operands or not types.shape(operands[-1].type):
        return
    if site.op.name == "arith.select" and not types.shape(operands[0].type):
        return
    first, *others = (site.extents(x) for x in operands if types.shape(x.type))
    for other in others:
        yield from map(equal, first, other)
    for result in site.op.results:
        yield from _fits_type(site, first, result.type)


@ACCESSES("memref.cast", "tensor.cast", "bufferization.clone", "enzyme.ignore_derivatives")
def _cast(site: Site) -> Iterator[Access]:
    source, type_ = site.op.operands[0], site.op.result.type
    if not isinstance(type_, (ir.RankedTensorType, ir.MemRefType)):
        return
    rank = len(types.shape(type_))
    if types.is_unranked(source.type):
        yield equal(_rank(site, source), site.of(rank), f"is out of bounds: the rank is not {rank}")
        source = buffers.cast(source, _loosest(type_))
    yield from _fits_type(site, site.extents(source), type_)
    if site.op.name == "memref.cast" and types.is_strided(type_) and types.is_strided(source.type):
        yield from _fits_layout(site, source, type_)


def _loosest(type_: ir.Type) -> ir.Type:
    return types.loosened(types.with_shape(type_, [types.DYNAMIC] * len(types.shape(type_))))


def _layout(site: Site, buffer: ir.Value) -> tuple[Polynomial, list[Polynomial]]:
    """Return the offset and the strides of a buffer."""
    if types.has_identity_layout(buffer.type):
        return ZERO, row_major(site.extents(buffer))
    offset, strides = layout_of(buffer)
    return site.of(offset), site.each(strides)


def row_major(extents: Sequence[Polynomial]) -> list[Polynomial]:
    return [product(extents[axis + 1 :]) for axis in range(len(extents))]


def _has_elements(site: Site, extents: Iterable[Polynomial]) -> list[Scope]:
    return [site.when("sgt", extent, ZERO) for extent in extents]


def _fits_layout(site: Site, source: ir.Value, type_: ir.Type) -> Iterator[Access]:
    """A stride matters only where there is a second element to reach."""
    if type_ == types.any_layout(type_):
        return
    problem, extents = f"is out of bounds: the layout is not that of {type_}", site.extents(source)
    (offset, strides), wanted = _layout(site, source), types.layout(type_)
    scopes = _has_elements(site, extents)
    if wanted.offset != types.DYNAMIC:
        yield equal(offset, site.of(wanted.offset), problem, scopes)
    for axis, (stride, plain) in enumerate(zip(wanted.strides, row_major(extents), strict=True)):
        if stride != types.DYNAMIC or types.has_identity_layout(type_):
            expected = plain if stride == types.DYNAMIC else site.of(stride)
            is_used = site.when("sgt", extents[axis], ONE)
            yield equal(strides[axis], expected, problem, [*scopes, is_used])


def _holds(site: Site, sizes: Sequence[Polynomial], count: Polynomial) -> Iterator[Access]:
    """Require that `sizes` multiply to `count`, and not only modulo 2^64."""
    problem = "is out of bounds: it changes the number of elements"
    yield from _sizes(sizes)
    yield equal(product(sizes), count, problem)
    if product(sizes).interval().high > MAX:
        yield _strided(site, ZERO, sizes, row_major(sizes), count, problem)


def _strided(
    site: Site,
    offset: Polynomial,
    sizes: Sequence[Polynomial],
    strides: Sequence[Polynomial],
    extent: Polynomial,
    problem: str,
) -> Access:
    loops = []
    for size, stride in zip(sizes, strides, strict=True):
        position, loop = site.loop(size)
        offset += stride * position
        loops.append(loop)
    return Access(offset, extent, problem, loops)


@ACCESSES("memref.expand_shape", "tensor.expand_shape")
def _expand_shape(site: Site) -> Iterator[Access]:
    source, *dynamic = site.op.operands
    sizes = site.each(build.join_extents(walk.integers(site.op, "static_output_shape"), dynamic))
    for group, extent in zip(buffers.groups_of(site.op), site.extents(source), strict=True):
        yield from _holds(site, [sizes[axis] for axis in group], extent)


@ACCESSES("memref.collapse_shape")
def _collapse_shape(site: Site) -> Iterator[Access]:
    source = site.op.operands[0]
    if types.has_identity_layout(source.type) or not types.is_strided(source.type):
        return
    (_, strides), extents = _layout(site, source), site.extents(source)
    problem = "is out of bounds: the dimensions that it joins are not contiguous"
    for group in buffers.groups_of(site.op):
        for outer, inner in pairwise(axis for axis in group if extents[axis] != ONE):
            used = [site.when("sgt", extents[axis], ONE) for axis in (outer, inner)]
            scopes = [*_has_elements(site, extents), *used]
            yield equal(strides[outer], strides[inner] * extents[inner], problem, scopes)


@ACCESSES("memref.reshape", "tensor.reshape")
def _reshape(site: Site) -> Iterator[Access]:
    (source, shape), type_ = site.op.operands, site.op.result.type
    if not types.is_unranked(source.type) and not types.is_unranked(type_):
        given = [buffers.load(shape, [build.index(k)]) for k in range(len(types.shape(type_)))]
        sizes = site.each(given)
        yield from _fits_type(site, sizes, type_)
        yield from _holds(site, sizes, product(site.extents(source)))


_VIEWS = behaviour.VIEWS - {"arith.select", "memref.view"} | {"memref.extract_strided_metadata"}


def _allocation(buffer: ir.Value) -> ir.Value | None:
    """Return the widest buffer of which `buffer` is known to be a view, if that has bounds."""
    while (op := walk.definer(buffer)) is not None and op.name in _VIEWS:
        buffer = op.operands[0]
    # Within a module, a buffer without dimensions may be passed as the base of any other.
    source = op or walk.block_of(buffer).owner.operation
    is_entry = source.name == "func.func" and "sym_visibility" not in source.attributes
    is_sized = types.shape(buffer.type) or is_entry or source.name in behaviour.ALLOCATIONS
    return buffer if is_sized and types.is_strided(buffer.type) else None


@ACCESSES("memref.reinterpret_cast")
def _reinterpret_cast(site: Site) -> Iterator[Access]:
    part = Slice.of(site.op)
    yield from _sizes(sizes := site.each(part.sizes))
    if (whole := _allocation(site.op.operands[0])) is None:
        return
    (first, strides), extents = _layout(site, whole), site.extents(whole)
    span = product(extents)
    if not types.has_identity_layout(whole.type):
        span = ONE
        for stride, extent in zip(strides, extents, strict=True):
            backwards = site.symbolic.apply("minsi", reach := stride * (extent - 1), ZERO)
            first, span = first + backwards, span + reach - backwards * 2
        span *= product(site.symbolic.apply("minsi", extent, ONE) for extent in extents)
    offset = site.of(part.offsets[0]) - first
    problem = "is out of bounds: it reaches outside the buffer"
    yield _strided(site, offset, sizes, site.each(part.strides), span, problem)


@ACCESSES("memref.view")
def _view(site: Site) -> Iterator[Access]:
    (source, shift, *dynamic), type_ = site.op.operands, site.op.result.type
    element = types.element(type_)
    size = (types.byte_size(types.element_or_self(element)) or 1) * vectors.size(element)
    sizes = site.each([*build.join_extents(types.shape(type_), dynamic), size])
    yield from _sizes(sizes)
    problem = "is out of bounds: it reaches outside the buffer"
    yield _strided(site, site.of(shift), sizes, row_major(sizes), site.extents(source)[0], problem)


@ACCESSES("tensor.empty", "tensor.generate", "tensor.splat")
def _new_tensor(site: Site) -> Iterator[Access]:
    for size in site.extents(site.op.result) if types.is_dynamic(site.op.result.type) else ():
        yield Access(size, site.of(MAX_EXTENT + 1), "cannot allocate this tensor")


@ACCESSES("tensor.concat")
def _concat(site: Site) -> Iterator[Access]:
    axis = ir.IntegerAttr(site.op.attributes["dim"]).value
    total, *others = map(site.extents, site.op.operands)
    for other in others:
        yield from (equal(total[k], other[k]) for k in range(len(total)) if k != axis)
        total[axis] += other[axis]
    yield from _fits_type(site, total, site.op.result.type)


@ACCESSES("tensor.pad")
def _pad(site: Site) -> Iterator[Access]:
    (source,), *dynamic = walk.segments(site.op)
    extents = site.extents(source)
    for name, values in zip(("static_low", "static_high"), dynamic, strict=True):
        for axis, margin in enumerate(build.join_extents(walk.integers(site.op, name), values)):
            yield within(site.of(margin), site.of(MAX_EXTENT + 1), axis)
            extents[axis] += site.of(margin)
    yield from _fits_type(site, extents, site.op.result.type)


@ACCESSES("tensor.gather", "tensor.scatter")
def _indexed(site: Site) -> Iterator[Access]:
    *_, whole, indices = site.op.operands
    axes = walk.integers(site.op, f"{site.op.name.removeprefix('tensor.')}_dims")
    extents, entries = site.extents(whole), site.extents(indices)[:-1]

    def farthest(at: list[ir.Value], carries: list[ir.Value]) -> list[ir.Value]:
        read = (buffers.load(indices, [*at, build.index(k)]) for k in range(len(axes)))
        found = (build.cast_integer(index, types.index()) for index in read)
        return [build.arith("maxui", *pair) for pair in zip(carries, found, strict=True)]

    most = build.loop_nest(build.dims(indices)[:-1], [build.index(0)] * len(axes), farthest)
    for axis, index in zip(axes, most, strict=True):
        yield within(site.of(index), extents[axis], axis, _has_elements(site, entries))
    moved = site.op.operands[0] if site.op.name == "tensor.scatter" else site.op.result
    rest = [ONE if axis in axes else extent for axis, extent in enumerate(extents)]
    if len(types.shape(moved.type)) != len(entries) + len(rest):
        rest = [extent for axis, extent in enumerate(extents) if axis not in axes]
    if site.op.name == "tensor.scatter":
        yield from map(equal, site.extents(moved), entries + rest)


@ACCESSES("linalg.pack", "linalg.unpack")
def _pack(site: Site) -> Iterator[Access]:
    is_pack, operands = site.op.name == "linalg.pack", list(site.op.operands)
    plain, packed = map(site.extents, operands[:2] if is_pack else operands[1::-1])
    static = walk.integers(site.op, "static_inner_tiles")
    tiles = site.each(
        build.join_extents(static, operands[len(operands) - static.count(types.DYNAMIC) :])
    )
    is_exact = is_pack and not walk.segments(site.op)[2]
    yield from map(equal, packed[len(plain) :], tiles)
    tile_of = dict(zip(walk.integers(site.op, "inner_dims_pos"), tiles, strict=True))
    has_order = "outer_dims_perm" in site.op.attributes
    order = walk.integers(site.op, "outer_dims_perm") if has_order else []
    for count, axis in zip(packed, order or range(len(plain)), strict=False):
        room = count * tile_of.get(axis, ONE)
        if is_exact or axis not in tile_of:
            yield equal(room, plain[axis])
        else:
            yield Access(room - plain[axis], site.of(MAX), _SHAPES)


def _trip_counts(site: Site, maps: Sequence[ir.AffineMap]) -> list[Polynomial]:
    """Return that of each loop of a linalg op: the extent of an axis that it alone indexes."""
    counts: dict[int, Polynomial] = {}
    for operand, map_ in zip(site.op.operands, maps, strict=True):
        for index, extent in zip(map_.results, site.extents(operand), strict=False):
            if isinstance(index, ir.AffineDimExpr):
                counts.setdefault(index.position, extent)
    return [counts[loop] for loop in range(maps[0].n_dims)]


@ACCESSES("linalg.*")
def _structured(site: Site) -> Iterator[Access]:
    maps = linalg.indexing_maps(site.op)
    if maps is None:
        return
    is_plain = all(map_.is_projected_permutation for map_ in maps)
    if is_plain and not any(types.is_dynamic(x.type) for x in site.op.operands):
        return  # The verifier has compared the shapes.
    counts = _trip_counts(site, maps)
    positions, loops = zip(*map(site.loop, counts), strict=True) if counts else ((), ())
    for operand, map_ in zip(site.op.operands, maps, strict=True):
        for axis, extent in enumerate(site.extents(operand)):
            if isinstance(index := map_.results[axis], ir.AffineDimExpr):
                yield equal(extent, counts[index.position])
            else:
                reached = linalg.interpret(index, positions, site.of, site.symbolic.apply)
                yield within(reached, extent, axis, loops)


def ranges(site: Site) -> list[list[Polynomial]]:
    """Return the lower bound, upper bound and step of each signed loop that an op counts."""
    op = site.op
    if op.name == linalg.GENERIC:
        return [[ZERO, x, ONE] for x in _trip_counts(site, linalg.indexing_maps(op) or [])]
    if op.name == "tensor.generate":
        return [[ZERO, x, ONE] for x in site.extents(op.result)]
    return [] if "unsignedCmp" in op.attributes else site.symbolic.bounds(op)


@ACCESSES("scf.for", "scf.parallel", "scf.forall")
def _step(site: Site) -> Iterator[Access]:
    problem = "has a step that is not positive"
    for lower, upper, step in site.symbolic.bounds(site.op):
        if "unsignedCmp" in site.op.attributes:
            yield Access(ZERO, step, problem, [site.when("ult", lower, upper)])
        else:
            yield Access(step - 1, site.of(MAX), problem, [site.when("slt", lower, upper)])
