"""Builds the IR of a plan for a loop tree."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import zip_longest

from mlir import ir

from enzyme_mlir.analysis.dependences.loop_tree import (
    Buffer,
    Copy,
    InductionVariable,
    Load,
    Loop,
    Node,
    Place,
    Statement,
    Store,
    Temporary,
    bounding_box,
)
from enzyme_mlir.analysis.dependences.relations import Bounds, Piece
from enzyme_mlir.analysis.polynomial_builder import PolynomialBuilder
from enzyme_mlir.analysis.polynomials import ZERO, Polynomial
from enzyme_mlir.analysis.reductions import SUM
from enzyme_mlir.codegen.nests.boxes import Number, build_box
from enzyme_mlir.codegen.nests.loop_distribution import Blocks, Box, Interchanged, Phase
from enzyme_mlir.codegen.nests.recognition import row_loop
from enzyme_mlir.ir import buffers, build, rewrite, types, walk
from enzyme_mlir.ir.addresses import layout_of
from enzyme_mlir.ir.loops import ROW, mark_minor

BLOCKS = "enzyme.contraction_blocks"
"""On a loop over the blocks of a nest, which hold its contractions."""

_EDGE = 32
"""The iterations in a block of a triangular nest. Its edges run as plain loops."""
_ROWS = 128
"""The most iterations in any other block."""
_MIN_ROWS, _ROOM = 4, 1 << 16
"""A block has fewer, down to the first number, if a temporary would have more entries than this."""

_Storage = dict[Buffer, tuple[ir.Value, list[Polynomial]]]
"""The buffer of each temporary or the rows of a flat one, and the subscripts of its first entry."""


@dataclass(frozen=True)
class Builder:
    """Builds in one block of the IR, and knows the values that are in reach there."""

    root: Loop
    minor: Collection[Statement]
    """The statements whose pieces in loops are of a lower order than the contractions."""
    numbers: PolynomialBuilder
    values: rewrite.ValueMap
    storage: _Storage
    short: tuple[Loop, ...] = ()
    """The loops that have been cut into the blocks of a triangular nest."""

    def declare(
        self, variables: Sequence[Temporary], pitches: Mapping[ir.Value, Polynomial]
    ) -> None:
        for x in variables:
            self.storage[x] = _allocate(x, [], "memref.alloca"), []
        for flat, pitch in pitches.items():
            self.storage[flat] = _in_rows(flat, self.numbers.number(pitch)), []

    def phases(self, phases: Sequence[Phase], expanded: Sequence[Temporary] = ()) -> None:
        """The `expanded` temporaries last for one block of the only phase."""
        for phase in phases:
            if isinstance(phase, Box):
                self._box(phase)
                continue
            if isinstance(phase, Blocks):
                loops = [self._blocks(phase, expanded)]
            elif isinstance(phase, Interchanged):
                loops = [self._interchanged(phase.pieces)]
            else:
                loops = self._loop(self.root, phase.pieces, 0)
            for loop in loops if self._is_minor(phase) else ():
                mark_minor(loop)

    def _is_minor(self, phase: Phase) -> bool:
        if isinstance(phase, Blocks):
            return all(map(self._is_minor, phase.phases))
        return isinstance(phase, Box) or all(x.statement in self.minor for x in phase.pieces)

    def node(self, node: Node) -> None:
        with node.op.location:
            if isinstance(node, InductionVariable):
                iv = node.results[0]
                self.values[iv] = build.cast_integer(self.numbers.number(node.value), iv.type)
            elif isinstance(node, Load):
                self.values[node.results[0]] = self._fetch(node.reads[0], node.results[0].type)
            elif isinstance(node, Store):
                self._write(self.values.get(node.operands[0], node.operands[0]), node.writes[0])
            elif isinstance(node, Copy):
                self._write(self._fetch(node.reads[0], node.entry), node.writes[0])
            else:
                rewrite.clone(node.op, self.values)

    def _inner(self) -> Builder:
        return replace(self, numbers=self.numbers.inner(), values=dict(self.values))

    def _locate(self, place: Place) -> tuple[ir.Value, list[Polynomial]]:
        subscripts = [x for x in place.subscripts if x is not None]
        if not isinstance(place.buffer, Temporary) and place.buffer not in self.storage:
            return place.buffer, subscripts
        buffer, origin = self.storage[place.buffer]
        return buffer, [x - first for x, first in zip_longest(subscripts, origin, fillvalue=ZERO)]

    def _fetch(self, place: Place, type_: ir.Type) -> ir.Value:
        buffer, subscripts = self._locate(place)
        return buffers.fetch(buffer, list(map(self.numbers.number, subscripts)), type_)

    def _write(self, value: ir.Value, place: Place) -> None:
        buffer, subscripts = self._locate(place)
        buffers.write(value, buffer, list(map(self.numbers.number, subscripts)))

    def _ends(self, bounds: Bounds) -> list[ir.Value]:
        ends = zip(("maxsi", "minsi"), bounds, strict=True)
        return [reduce(partial(build.arith, op), map(self.numbers.number, x)) for op, x in ends]

    def _box(self, box: Box) -> None:
        statement, bounds = box.piece
        if (row := row_loop(statement)) is not None:
            return self._along_rows(box.piece, row)
        ranges = {x: (a, b) for x, ((a,), (b,)) in zip(statement.loops, bounds, strict=True)}
        runs = build.all_of(build.cmpi("slt", *self._ends(x)) for x in bounds)
        inside = ir.InsertionPoint.at_block_begin(walk.body(build.if_else(runs, list)))
        with inside, statement.loops[-1].op.location:
            build_box(statement, ranges, self.short, self._locate, self.numbers.inner().number)

    def _along_rows(self, piece: Piece, row: Loop) -> None:
        """Build a small sum with `row` innermost, and its totals in a row that registers hold."""
        statement = piece.statement
        assert statement.step is not None
        _, op, total, term = statement.step
        bounds = dict(zip(statement.loops, piece.bounds, strict=True))
        output = statement.last.writes
        sums, count = Temporary(total.type), (row.upper - row.lower).constant or 0
        own = [Place(sums, (Polynomial.of(row.index),))]
        with op.location:
            self.storage[sums] = _allocate(sums, [count], "memref.alloca"), [row.lower]
        add = [Load(op, (), [total], own) if x is statement.total else x for x in statement.sites]
        add[-1] = Store(op, [op.result], writes=own)
        start: list[Node] = [Copy(op, reads=output, writes=own, entry=total.type)]
        end: list[Node] = [Copy(op, reads=own, writes=output, entry=total.type)]
        if op.name == SUM.name and statement.is_reorderable:  # Threads must still see a sum.
            with op.location:
                start = [Store(op, [SUM.identity(total.type)], writes=own)]
            end = [Load(op, (), [total], output), Load(op, (), [term], own), Node(op)]
            end.append(statement.last)

        def nest(builder: Builder, loops: Sequence[Loop], body: Callable[[Builder], None]) -> None:
            if not loops:
                return body(builder)
            made = builder._each(loops[0], bounds[loops[0]], lambda x: nest(x, loops[1:], body))
            if loops[0] is row:
                made.attributes[ROW] = ir.UnitAttr.get()

        def elements(builder: Builder) -> None:
            summed = [x for x in others if not output[0].varies_with(x)]
            for loops, nodes in ([], start), (summed, add), ([], end):
                nest(builder, [*loops, row], partial(Builder._nodes, nodes=nodes))

        others = [x for x in statement.loops if x is not row]
        nest(self, [x for x in others if output[0].varies_with(x)], elements)

    def _nodes(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            self.node(node)

    def _blocks(self, phase: Blocks, expanded: Sequence[Temporary]) -> ir.Operation:
        (first,), (end,) = phase.block
        lower, upper = self._ends(phase.whole)
        size = build.index(_EDGE if phase.has_edges else _ROWS)
        if phase.whole == Bounds.of(self.root) and not phase.has_edges:
            count = (self.root.upper - self.root.lower).constant or 0
            size = build.index(count) if count in range(1, _ROWS) else size
        extents = {x: row_extents(x, self.numbers.number) for x in expanded}
        for row in extents.values():
            room = build.arith("divui", _ROOM, build.index(build.product(row)))
            size = build.arith("minsi", size, build.arith("maxsi", room, _MIN_ROWS))
        for x in expanded:
            origin = [first, *(start for start, _ in bounding_box(x.loops)[1:])]
            self.storage[x] = _allocate(x, [size, *extents[x]], "memref.alloc"), origin

        def block(start: ir.Value) -> None:
            ends = [start, build.arith("minsi", build.arith("addi", start, size), upper)]
            if phase.loop.is_reversed:
                both = build.arith("addi", lower, upper)
                ends = [build.arith("subi", both, x) for x in reversed(ends)]
            inner = replace(self._inner(), short=self.short + (phase.loop,) * phase.has_edges)
            inner.numbers.learn(first, ends[0])
            inner.numbers.learn(end, ends[1])
            inner.phases(phase.phases)

        with phase.loop.op.location:
            loop = build.each(lower, upper, size, block)
        loop.attributes[BLOCKS] = ir.UnitAttr.get()
        for x in expanded:
            buffers.free(self.storage[x][0])
        return loop

    def _loop(self, loop: Loop, pieces: Sequence[Piece], depth: int) -> list[ir.Operation]:
        """Build each part of `loop` in which some of `pieces` lie."""
        parts: dict[Bounds, list[Piece]] = {}
        for piece in sorted(pieces, key=lambda x: x.bounds[depth].lowers != (loop.lower,)):
            parts.setdefault(piece.bounds[depth], []).append(piece)
        inside = [{(x.statement, x.bounds[depth + 1 :]) for x in part} for part in parts.values()]
        if len(parts) == 2 and inside[0] == inside[1]:
            parts = {Bounds.of(loop): next(iter(parts.values()))}
        ordered = list(parts.items())[:: -1 if loop.is_reversed else 1]
        return [
            self._each(loop, x, partial(Builder._body, loop=loop, pieces=part, depth=depth))
            for x, part in ordered
        ]

    def _body(self, loop: Loop, pieces: Sequence[Piece], depth: int) -> None:
        for child in loop.body:
            if isinstance(child, Loop):
                self._loop(child, [x for x in pieces if child in x.statement.loops], depth + 1)
            elif any(child in x.statement.sites for x in pieces):
                self.node(child)

    def _interchanged(self, pieces: Sequence[Piece]) -> ir.Operation:
        (outer, inner), (across, down) = pieces[0].statement.loops, pieces[0].bounds
        sites = {node: site for x in pieces for node, site in x.statement.sites.items()}
        body = partial(Builder._nodes, nodes=sorted(sites, key=sites.__getitem__))
        return self._each(inner, down, lambda x: x._each(outer, across, body))

    def _each(self, loop: Loop, bounds: Bounds, body: Callable[[Builder], object]) -> ir.Operation:
        def iteration(iv: ir.Value) -> None:
            index = build.arith("subi", last, iv) if loop.is_reversed else iv
            (inner := self._inner()).numbers.learn(Polynomial.of(loop.index), index)
            body(inner)

        with loop.op.location:
            lower, upper = self._ends(bounds)
            last = build.arith("subi", build.arith("addi", lower, upper), 1)
            return build.each(lower, upper, 1, iteration)


def row_extents(temporary: Temporary, number: Number) -> list[ir.Value]:
    """Build the extents of what `temporary` holds for one iteration of the outermost loop."""
    return [build.arith("maxsi", number(b - a), 1) for a, b in bounding_box(temporary.loops)[1:]]


def _allocate(temporary: Temporary, extents: Sequence[build.Extent], name: str) -> ir.Value:
    entry = temporary.entry
    return buffers.allocate_lanes(types.shape(entry), extents, types.element(entry), name)


def _in_rows(flat: ir.Value, pitch: ir.Value) -> ir.Value:
    """View the last axis of a buffer as two."""
    (offset, strides), (*extents, length) = layout_of(flat), build.dims(flat)
    extents += [build.arith("ceildivui", length, pitch), pitch]
    strides.insert(-1, build.multiply(pitch, strides[-1]))
    (start, *steps), _ = build.split_extents([offset, *strides])
    shape, layout = build.split_extents(extents)[0], types.Layout(steps, start)
    type_ = types.memref(shape, types.element(flat.type), layout, flat.type)
    return buffers.Slice([offset], extents, strides).apply("memref.reinterpret_cast", [flat], type_)
