"""Building ops on buffers and slices, lanes included."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from mlir import ir

from enzyme_mlir.ir import build, llvm, types, walk
from enzyme_mlir.ir.build import Extent

LANES_MARK = "enzyme.lanes"
"""On an allocation: how many of its last dimensions are lanes."""

DEPTH_MARK = "enzyme.depth"
"""On a push: by how many entries it can make the stack grow while the loop around it runs."""


def allocate(
    extents: Sequence[Extent],
    element: ir.Type,
    name: str = "memref.alloc",
    like: ir.Type | None = None,
) -> ir.Value:
    static, dynamic = build.split_extents(extents)
    type_ = types.memref(static, element, like=like)
    return build.value(name, dynamic, type_, build.segment_sizes(len(dynamic), 0))


def allocate_lanes(
    lanes: Sequence[Extent],
    extents: Sequence[Extent],
    element: ir.Type,
    name: str = "memref.alloc",
) -> ir.Value:
    """Allocate a buffer of shape `lanes + extents` whose lanes lie innermost in memory."""
    storage = allocate([*extents, *lanes], element, name)
    if lanes:
        storage.owner.attributes[LANES_MARK] = build.i64(len(lanes))
    count, rank = len(extents), len(extents) + len(lanes)
    return transpose(storage, [*range(count, rank), *range(count)])


def allocate_like(buffer: ir.Value) -> ir.Value:
    """Allocate a row-major buffer with the shape of `buffer`."""
    return allocate(build.dims(buffer), types.element(buffer.type), like=buffer.type)


def allocate_as(type_: ir.Type, extents: Sequence[Extent], problem: str = "") -> ir.Value:
    """Allocate a buffer that can stand in for one of `type_`, or refuse at the current location."""
    if types.is_memref(type_) and not types.holds_handles(type_) and types.admits_row_major(type_):
        return cast(allocate(extents, types.element(type_), like=type_), type_)
    problem = problem or f"a custom rule needs a new {type_} here, which cannot be allocated"
    raise build.error(problem)


def zeros(type_: ir.Type, extents: Sequence[Extent], problem: str = "") -> ir.Value:
    """Build a value or a new buffer of zeros."""
    if types.is_handle(type_):
        clear(buffer := allocate_as(type_, extents, problem))
        return buffer
    element = build.constant(0, types.element(type_))
    return build.splat(element, extents) if types.is_tensor(type_) else element


def free(buffer: ir.Value) -> None:
    if types.is_pointer(buffer.type):
        llvm.call_c("free", [buffer])
    else:
        build.op("memref.dealloc", [buffer])


def free_locals(function: ir.Operation) -> None:
    """Free each buffer that `function` allocates and does not return, where its block ends."""
    for op in walk.named(function, "memref.alloc"):
        if (end := walk.terminator(op.block)) not in walk.users(op.result):
            with build.before(end):
                free(op.result)


def fill(buffer: ir.Value, element: ir.Value) -> None:
    made = build.op("linalg.fill", [element, buffer], (), build.segment_sizes(1, 1), regions=1)
    body = build.block(made, [element.type, element.type])
    with ir.InsertionPoint(body):
        build.op("linalg.yield", [body.arguments[0]])


def clear(buffer: ir.Value) -> None:
    fill(buffer, build.constant(0, types.element(buffer.type)))


def cast(shaped: ir.Value, type_: ir.Type) -> ir.Value:
    if shaped.type == type_:
        return shaped
    return build.value("memref.cast" if types.is_memref(type_) else "tensor.cast", [shaped], type_)


def transposed_type(source: ir.Type, order: Sequence[int]) -> ir.Type:
    extents, (strides, offset) = types.shape(source), types.layout(source)
    layout = types.Layout([strides[axis] for axis in order], offset)
    return types.memref([extents[axis] for axis in order], types.element(source), layout, source)


def transpose(buffer: ir.Value, order: Sequence[int]) -> ir.Value:
    """View `buffer` so that its axis `order[i]` is axis `i`."""
    if list(order) == sorted(order):
        return buffer
    permutation = ir.AffineMapAttr.get(ir.AffineMap.get_permutation(list(order)))
    type_ = transposed_type(buffer.type, order)
    return build.value("memref.transpose", [buffer], type_, {"permutation": permutation})


def permutation_of(transpose: ir.Operation) -> list[int]:
    """Return the `order` of a `memref.transpose`."""
    results = ir.AffineMapAttr(transpose.attributes["permutation"]).value.results
    return [ir.AffineDimExpr(x).position for x in results]


def groups_of(reshape: ir.Operation) -> list[list[int]]:
    """Return the axes that a `collapse_shape` joins into each, or an `expand_shape` makes of it."""
    groups = ir.ArrayAttr(reshape.attributes["reassociation"])
    return [[ir.IntegerAttr(axis).value for axis in ir.ArrayAttr(group)] for group in groups]


def load(shaped: ir.Value, indices: Sequence[Extent]) -> ir.Value:
    """Return one element of a buffer or a tensor."""
    name = "tensor.extract" if types.is_tensor(shaped.type) else "memref.load"
    return build.value(name, [shaped, *map(build.index, indices)], types.element(shaped.type))


def read(buffer: ir.Value, indices: Sequence[ir.Value] = ()) -> ir.Value:
    """Copy to a tensor the leading dimensions of `buffer`, at `indices` in the trailing ones."""
    extents = types.shape(buffer.type)
    type_ = types.tensor(extents[: len(extents) - len(indices)], types.element(buffer.type))
    return build.value("enzyme.read", [buffer, *indices], type_)


def fetch(buffer: ir.Value, indices: Sequence[ir.Value], type_: ir.Type) -> ir.Value:
    """Build the `read` or the `load` that gives back a value of `type_` which `write` stored."""
    return (read if types.is_tensor(type_) else load)(buffer, indices)


def store(element: ir.Value, shaped: ir.Value, indices: Sequence[Extent]) -> list[ir.Value]:
    """The converse of `load`. Return the new tensor, or nothing for a buffer."""
    operands = [element, shaped, *map(build.index, indices)]
    if types.is_tensor(shaped.type):
        return [build.value("tensor.insert", operands, shaped.type)]
    return list(build.op("memref.store", operands).results)


def write(stored: ir.Value, buffer: ir.Value, indices: Sequence[ir.Value] = ()) -> ir.Operation:
    """Store one element, or a tensor as the converse of `read`."""
    name = "enzyme.write" if types.is_tensor(stored.type) else "memref.store"
    return build.op(name, [stored, buffer, *indices])


def broadcast(single: ir.Value, lanes: Sequence[int]) -> ir.Value:
    type_ = types.with_lanes(single.type, lanes)
    return build.value("enzyme.broadcast", [single], type_, {"shape": build.i64s(lanes)})


def new_stack(entry: ir.Type) -> ir.Value:
    return build.value("enzyme.init", [], types.stack_of(entry))


def push(stack: ir.Value, pushed: ir.Value, depth: int | None = None) -> ir.Operation:
    marks = {} if depth is None else {DEPTH_MARK: build.i64(depth)}
    return build.op("enzyme.push", [stack, pushed], attributes=marks)


def pop(stack: ir.Value) -> ir.Value:
    return build.value("enzyme.pop", [stack], types.stack_entry(stack.type))


@dataclass(frozen=True)
class Slice:
    """The offsets, sizes and strides of a subview, or of a tensor's extract or insert."""

    offsets: list[Extent]
    sizes: list[Extent]
    strides: list[Extent]

    @staticmethod
    def of(op: ir.Operation) -> Slice:
        names = ("static_offsets", "static_sizes", "static_strides")
        parts = zip(names, walk.segments(op)[-3:], strict=True)
        return Slice(*(build.join_extents(walk.integers(op, name), x) for name, x in parts))

    @staticmethod
    def whole(extents: Sequence[Extent]) -> Slice:
        return Slice([0] * len(extents), list(extents), [1] * len(extents))

    def under(self, offset: Extent, size: Extent) -> Slice:
        """Return this slice with a new leading dimension."""
        return Slice([offset, *self.offsets], [size, *self.sizes], [1, *self.strides])

    def apply(self, name: str, sources: Sequence[ir.Value], result: ir.Type) -> ir.Value:
        """Build the op `name` on this slice."""
        attributes, groups = {}, [[source] for source in sources]
        for key, extents in vars(self).items():
            static, dynamic = build.split_extents(extents)
            attributes[f"static_{key}"] = build.i64s(static)
            groups.append(dynamic)
        attributes.update(build.segment_sizes(*map(len, groups)))
        return build.value(name, [x for group in groups for x in group], result, attributes)

    def view(self, buffer: ir.Value, extents: Sequence[int] | None = None) -> ir.Value:
        """Build this subview of `buffer`. Unit sizes are dropped to fit `extents`, if given."""
        extents = build.split_extents(self.sizes)[0] if extents is None else extents
        return self.apply("memref.subview", [buffer], self.view_type(buffer.type, extents))

    def view_type(self, source: ir.Type, extents: Sequence[int]) -> ir.Type:
        """Return the type of this subview of `source`, with unit sizes dropped to fit `extents`."""
        starts, sizes, steps = (build.split_extents(x)[0] for x in vars(self).values())
        strides, offset = types.layout(source)
        terms = [offset, *map(types.times, starts, strides)]
        kept: list[int] = []
        for size, step, stride in zip(sizes, steps, strides, strict=True):
            if len(kept) < len(extents) and size == extents[len(kept)]:
                kept.append(types.times(step, stride))
        layout = types.Layout(kept, types.DYNAMIC if types.DYNAMIC in terms else sum(terms))
        return types.memref(extents, types.element(source), layout, source)


def lane(batched: ir.Value, position: Extent, type_: ir.Type) -> ir.Value:
    """Return one lane of `batched`, as a value of `type_` but for a memref's layout."""
    if not types.is_tensor(type_) and not types.is_memref(type_):
        return build.value("tensor.extract", [batched, build.index(position)], type_)
    rank = len(types.shape(batched.type))
    part = Slice.whole([build.dim(batched, axis) for axis in range(1, rank)]).under(position, 1)
    if types.is_tensor(type_):
        return part.apply("tensor.extract_slice", [batched], type_)
    return part.view(batched, types.shape(type_))


def with_lane(batched: ir.Value, position: Extent, single: ir.Value) -> ir.Value:
    """Return the tensor `batched` with one lane replaced."""
    if not types.is_tensor(single.type):
        return store(single, batched, [position])[0]
    part = Slice.whole(build.dims(single)).under(position, 1)
    return part.apply("tensor.insert_slice", [single, batched], batched.type)
