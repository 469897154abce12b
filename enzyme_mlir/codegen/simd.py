"""Flat vectors: shuffling them, running scalar code on them, and moving small blocks of memory, in
any strided layout, to and from them.

Elements lie in the vector in column-major order. The lanes of a derivative are its leading
dimensions and are innermost in the buffers that we allocate, so they move without a shuffle.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from mlir import ir
from numpy.typing import NDArray

from enzyme_mlir.ir import buffers, build, types, vectors, walk
from enzyme_mlir.ir.build import Extent

Positions = NDArray[np.int64]

MAX_ELEMENTS = 256
"""The most elements that a tensor may have and still live in registers."""

STREAMED = "enzyme.streamed"
"""Marks a write of whole cache lines, which need not stay in the caches."""

_MAX_SCALAR_ACCESSES = 16
_ENDLESS = 1 << 48


def is_scalar(type_: ir.Type) -> bool:
    return isinstance(type_, (ir.FloatType, ir.IntegerType, ir.IndexType))


def width(type_: ir.Type) -> int:
    """Return the bits of a float or integer, or of each one in a vector."""
    scalar = types.element_or_self(type_)
    return scalar.width if isinstance(scalar, (ir.FloatType, ir.IntegerType)) else 64


def is_packed(shaped: ir.Type) -> bool:
    """Whether the elements of a buffer lie in it as they would in a vector, which bits do not."""
    return is_scalar(types.element(shaped)) and width(shaped) in (8, 16, 32, 64)


def has_packed_rows(buffer: ir.Type) -> bool:
    """Whether a vector can be loaded from along the last dimension of a buffer."""
    return is_packed(buffer) and types.layout(buffer).strides[-1] == 1


def fits(type_: ir.Type) -> bool:
    """Whether a number, or the contents of a tensor or buffer, can live in registers."""
    return register_type(types.shape(type_), types.element(type_)) is not None


def register_type(extents: Sequence[int], element: ir.Type) -> ir.Type | None:
    """Return the vector that holds a block of this shape, if the block is small and plain."""
    is_small = all(extent > 0 for extent in extents) and math.prod(extents) <= MAX_ELEMENTS
    return flat_vector(math.prod(extents), element) if is_small and is_scalar(element) else None


def flat_vector(length: int, element: ir.Type) -> ir.Type:
    return ir.VectorType.get([length], element)


def length_of(vector: ir.Value) -> int:
    return math.prod(ir.VectorType(vector.type).shape)


def positions(extents: Sequence[int]) -> Positions:
    """Return where in its vector each element of a block lies."""
    return np.arange(math.prod(extents)).reshape(extents, order="F")


def shuffle(vector: ir.Value, picks: Positions, other: ir.Value | None = None) -> ir.Value:
    """Build the block whose elements lie at `picks` in `vector` followed by `other`."""
    return vectors.pick(vector, picks.ravel(order="F"), other)


def concatenate(parts: Sequence[ir.Value]) -> ir.Value:
    if len(parts) == 1:
        return parts[0]
    half = 1 << ((len(parts) - 1).bit_length() - 1)
    return overlay(concatenate(parts[:half]), concatenate(parts[half:]), None)


def overlay(base: ir.Value, other: ir.Value, picks: Positions | None) -> ir.Value:
    """Shuffle two vectors of any lengths, or with no `picks` join them end to end."""
    first, second = length_of(base), length_of(other)
    picks = np.arange(first + second) if picks is None else picks
    # MLIR lowers a shuffle of unequal vectors one element at a time.
    if second < first:
        other = shuffle(other, np.arange(first) % second)
    elif first < second:
        base = shuffle(base, np.arange(second) % first)
        picks = np.where(picks < first, picks, picks + second - first)
    return shuffle(base, picks, other)


def splat(scalar: ir.Value, length: int) -> ir.Value:
    return build.value("vector.broadcast", [scalar], flat_vector(length, scalar.type))


def element(vector: ir.Value, position: Extent) -> ir.Value:
    return vectors.extract(vector, [position])


def from_elements(scalars: Sequence[ir.Value]) -> ir.Value:
    return build.value("vector.from_elements", scalars, flat_vector(len(scalars), scalars[0].type))


def index_vector(numbers: Positions) -> ir.Value:
    flat = numbers.ravel(order="F").tolist()
    type_ = flat_vector(len(flat), types.index())
    entries = [ir.IntegerAttr.get(types.index(), number) for number in flat]
    attributes = {"value": ir.DenseElementsAttr.get(entries, type_)}
    return build.value("arith.constant", [], type_, attributes)


def ramp(first: ir.Value, length: int) -> ir.Value:
    """Build the induction variables of so many iterations in step."""
    return build.arith("addi", splat(first, length), index_vector(np.arange(length)))


def load(buffer: ir.Value, indices: Sequence[Extent], length: int) -> ir.Value:
    type_ = flat_vector(length, types.element(buffer.type))
    return build.value("vector.load", [buffer, *map(build.index, indices)], type_)


def store(vector: ir.Value, buffer: ir.Value, indices: Sequence[Extent]) -> ir.Operation:
    return build.op("vector.store", [vector, buffer, *map(build.index, indices)])


def differ(a: ir.Value, b: ir.Value) -> ir.Value:
    """Build whether two numbers, or each lane of two vectors, differ in any bit."""
    if isinstance(types.element_or_self(a.type), ir.FloatType):
        bits = types.with_element(a.type, types.integer(width(a.type)))
        a, b = (build.value("arith.bitcast", [x], bits) for x in (a, b))
    return build.cmpi("ne", a, b)


def widen(op: ir.Operation, operands: Sequence[ir.Value], length: int) -> list[ir.Value]:
    """Build a scalar op of `arith` or `math` on these vectors, and return its results."""
    with op.location:
        if op.name == "arith.constant":
            return [splat(op.clone().operation.result, length)]
        results = [flat_vector(length, type_) for type_ in op.results.types]
        return list(build.op(op.name, operands, results, walk.attributes(op)).results)


def is_scalar_arithmetic(body: ir.Block) -> bool:
    return all(
        op.name.startswith(("arith.", "math.", "linalg.index", "linalg.yield", "tensor.yield"))
        and all(is_scalar(value.type) for value in (*op.operands, *op.results))
        for op in walk.ops(body)
    )


def on_vectors(
    body: ir.Block,
    arguments: Sequence[ir.Value],
    ivs: Sequence[Positions | ir.Value],
    length: int,
) -> list[ir.Value]:
    """Build `body` on vectors of `length` elements. Return what it yields."""
    wide: dict[ir.Value, ir.Value] = dict(zip(body.arguments, arguments, strict=True))
    *ops, last = walk.ops(body)

    def operands(op: ir.Operation) -> list[ir.Value]:
        return [wide[x] if x in wide else splat(x, length) for x in op.operands]

    for op in ops:
        if op.name == "linalg.index":
            iv = ivs[ir.IntegerAttr(op.attributes["dim"]).value]
            wide[op.result] = iv if isinstance(iv, ir.Value) else index_vector(iv)
        else:
            wide.update(zip(op.results, widen(op, operands(op), length), strict=True))
    return operands(last)


@dataclass(frozen=True)
class Elements:
    """A block of `memory`, which is a flat buffer."""

    memory: ir.Value
    offset: Extent
    extents: Sequence[int]
    strides: Sequence[Extent]

    @staticmethod
    def of(buffer: ir.Value) -> Elements:
        """Build a flat view of `buffer`. Its extents may be dynamic: take a `part` to access it."""
        extents, element = types.shape(buffer.type), types.element(buffer.type)
        results = [types.memref([], element, like=buffer.type)]
        results += [types.index()] * (1 + 2 * len(extents))
        base, offset, *rest = build.op("memref.extract_strided_metadata", [buffer], results).results
        known = types.layout(buffer.type)
        pairs = zip([known.offset, *known.strides], [offset, *rest[len(extents) :]], strict=True)
        start, *strides = (found if x == types.DYNAMIC else x for x, found in pairs)
        flat_type = types.memref([_ENDLESS], element, like=buffer.type)
        memory = buffers.Slice.whole([_ENDLESS]).apply("memref.reinterpret_cast", [base], flat_type)
        return Elements(memory, start, extents, strides)

    @staticmethod
    def on_stack(extents: Sequence[int], element: ir.Type) -> Elements:
        memory = buffers.allocate([math.prod(extents)], element, "memref.alloca")
        strides = [math.prod(extents[:axis]) for axis in range(len(extents))]
        return Elements(memory, 0, extents, strides)

    def part(
        self, offsets: Sequence[Extent], extents: Sequence[int], steps: Sequence[Extent] = ()
    ) -> Elements:
        start = self.offset
        for offset, stride in zip(offsets, self.strides, strict=True):
            start = build.add(start, build.multiply(offset, stride))
        strides = list(map(build.multiply, self.strides, steps)) if steps else self.strides
        return Elements(self.memory, start, extents, strides)

    def load(self) -> ir.Value:
        return self._by_layout(lambda elements: [elements._load()])[0]

    def store(self, vector: ir.Value) -> None:
        self._by_layout(lambda elements: elements._store(vector))

    def stream(self, vector: ir.Value, line_bytes: int) -> None:
        """Store a block without fetching its cache lines. If it is row-major, it must fill them."""
        steps = [math.prod(self.extents[axis + 1 :]) for axis in range(len(self.extents))]
        if build.split_extents(self.strides)[0] != steps:
            self.store(vector)
            return
        marks = {"nontemporal": ir.BoolAttr.get(True), "alignment": build.i64(line_bytes)}
        in_order = shuffle(vector, positions(self.extents).ravel())
        build.op("vector.store", [in_order, self.memory, build.index(self.offset)], (), marks)

    def _by_layout(self, access: Callable[[Elements], list[ir.Value]]) -> list[ir.Value]:
        """Build `access`, and a faster one beside it if the lanes may turn out to be adjacent."""
        kept = [axis for axis, extent in enumerate(self.extents) if extent > 1]
        extents, strides = [self.extents[k] for k in kept], [self.strides[k] for k in kept]
        elements = Elements(self.memory, self.offset, extents, strides)
        if (
            not kept
            or isinstance(strides[0], int)
            or elements._runs()
            or not is_packed(self.memory.type)
        ):
            return access(elements)
        adjacent = Elements(self.memory, self.offset, extents, [1, *strides[1:]])
        is_adjacent = build.cmpi("eq", strides[0], build.index(1))
        branch = build.if_else(is_adjacent, lambda: access(adjacent), lambda: access(elements))
        return list(branch.results)

    def _runs(self) -> list[int]:
        """Return the axes that together span adjacent elements, fastest first."""
        axes: list[int] = []
        length = 1
        static = {x: axis for axis, x in enumerate(self.strides) if isinstance(x, int)}
        while length in static and is_packed(self.memory.type):
            axes.append(static[length])
            length *= self.extents[axes[-1]]
        return axes

    def _pieces(self) -> tuple[list[ir.Value], Positions]:
        """Return where each run starts, and in column k the positions of run k in the vector."""
        inner = self._runs()
        outer = [axis for axis in range(len(self.extents)) if axis not in inner]
        starts = [self.offset]
        for axis in outer:
            steps = [build.multiply(k, self.strides[axis]) for k in range(self.extents[axis])]
            starts = [build.add(start, step) for step in steps for start in starts]
        order = positions(self.extents).transpose([*inner, *outer])
        return list(map(build.index, starts)), order.reshape(-1, len(starts), order="F")

    def _is_scattered(self) -> bool:
        many = math.prod(self.extents) > _MAX_SCALAR_ACCESSES
        return many and is_packed(self.memory.type) and not self._runs()

    def _gather_operands(self) -> list[ir.Value]:
        length = math.prod(self.extents)
        offsets = splat(build.index(self.offset), length)
        for coordinates, stride in zip(np.indices(self.extents), self.strides, strict=True):
            step = splat(build.index(stride), length)
            distances = build.arith("muli", index_vector(coordinates), step)
            offsets = build.arith("addi", offsets, distances)
        mask = build.constant(1, flat_vector(length, types.integer(1)))
        return [self.memory, build.index(0), offsets, mask]

    def _load(self) -> ir.Value:
        if self._is_scattered():
            element = types.element(self.memory.type)
            unused = build.constant(0, flat_vector(math.prod(self.extents), element))
            return build.value("vector.gather", [*self._gather_operands(), unused], unused.type)
        starts, order = self._pieces()
        if len(order) == 1:
            return from_elements([buffers.load(self.memory, [start]) for start in starts])
        runs = [load(self.memory, [start], len(order)) for start in starts]
        return shuffle(concatenate(runs), np.argsort(order.ravel(order="F")))

    def _store(self, vector: ir.Value) -> list[ir.Value]:
        if self._is_scattered():
            build.op("vector.scatter", [*self._gather_operands(), vector])
            return []
        starts, order = self._pieces()
        for start, picks in zip(starts, order.T, strict=True):
            if len(picks) == 1:
                buffers.write(element(vector, int(picks[0])), self.memory, [start])
            else:
                store(shuffle(vector, picks), self.memory, [start])
        return []
