"""Loops that take many directions through a sweep, one chunk of lanes at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise

from mlir import ir

from enzyme_mlir.dialect.requests import Mode
from enzyme_mlir.ir import buffers, build, floats, types
from enzyme_mlir.ir.build import Extent
from enzyme_mlir.operators.problem import Part
from enzyme_mlir.operators.scope import Scope, copy, reshaped
from enzyme_mlir.operators.sweeps import Buffers, Sweep


@dataclass(frozen=True)
class Chunk:
    """The directions from `start` on, with seeds and products as matrices of elements by lanes."""

    start: ir.Value
    width: int
    seeds: Buffers
    products: Buffers

    def each(
        self, first: Extent, end: Extent, body: Callable[[ir.Value, ir.Value], object]
    ) -> None:
        """Loop over its directions in a range, with the place of each in that, and its lane."""
        lower = build.arith("maxsi", self.start, first)
        upper = build.arith("minsi", build.arith("addi", self.start, self.width), end)
        less = partial(build.arith, "subi")
        build.each(lower, upper, 1, lambda i: body(less(i, first), less(i, self.start)))

    def transfer(
        self,
        lanes: ir.Value,
        matrix: ir.Value,
        bounds: Sequence[Extent],
        *,
        inwards: bool = False,
        by_column: bool = False,
    ) -> None:
        """Copy from `lanes` to a matrix that has a row for each direction within `bounds`."""

        def move(i: ir.Value, row: ir.Value, lane: ir.Value) -> None:
            ends = (lanes, [i, lane]), (matrix, [i, row] if by_column else [row, i])
            source, (target, at) = reversed(ends) if inwards else ends
            number = floats.resize(buffers.load(*source), types.element(target.type))
            buffers.write(number, target, at)

        first, end = bounds
        build.each(0, build.dim(lanes, 0), 1, lambda i: self.each(first, end, partial(move, i)))


Step = Callable[[Chunk], None]


def in_chunks(
    sweep: Sweep, width: int, count: Extent, fill: Step, drain: Step, given_seeds: Buffers = ()
) -> None:
    """Without directions there is still one pass, for the value."""
    scope, ends = sweep.scope, sweep.subject.ends(sweep.mode)
    seeds, products = given_seeds or scope.scratch(ends[0], width), scope.scratch(ends[1], width)
    flat = [
        [reshaped(x, [scope.size(part), width]) for x, part in zip(*pair, strict=True)]
        for pair in zip((seeds, products), ends, strict=True)
    ]

    def one_pass(start: ir.Value) -> None:
        chunk = Chunk(start, width, *flat)
        fill(chunk)
        sweep(width, seeds, products)
        drain(chunk)

    build.each(0, build.arith("maxsi", count, 1), width, one_pass)


def one_product(sweep: Sweep, seeds: Buffers, products: Buffers) -> None:
    """Take one direction through, and leave its seeds as they are."""
    is_used_up = sweep.mode is Mode.REVERSE and sweep.subject.in_place
    copies = sweep.scope.scratch(sweep.subject.ends(sweep.mode)[0] if is_used_up else ())
    for seed, private in zip(seeds, copies, strict=False):
        copy(seed, private)
    sweep(1, copies or seeds, products)


def many_products(sweep: Sweep, width: int, seeds: Buffers, products: Buffers) -> None:
    """Take through the directions that the first dimension of the seeds lists."""
    count = build.dim(seeds[0], 0)

    def fill(chunk: Chunk) -> None:
        for lanes, batch in zip(chunk.seeds, seeds, strict=True):
            buffers.clear(lanes)
            rows = reshaped(batch, [count, build.dim(lanes, 0)])
            chunk.transfer(lanes, rows, (0, count), inwards=True)

    def drain(chunk: Chunk) -> None:
        for lanes, batch in zip(chunk.products, products, strict=True):
            chunk.transfer(lanes, reshaped(batch, [count, build.dim(lanes, 0)]), (0, count))

    in_chunks(sweep, width, count, fill, drain)


def offsets(scope: Scope, parts: Sequence[Part]) -> list[Extent]:
    """Return where each part starts if all are laid end to end, and where the last one ends."""
    first: Extent = 0
    return list(accumulate(map(scope.size, parts), build.add, initial=first))


def dense_matrix(sweep: Sweep, width: int, blocks: Buffers, is_symmetric: bool) -> None:
    """Take every unit direction through. `blocks` go by output, and then by input.

    Forward mode gives columns, which are slow to store. Those of a symmetric matrix are its rows.
    """
    scope, forward = sweep.scope, sweep.mode is Mode.FORWARD
    inputs, outputs = sweep.subject.ends(Mode.FORWARD)
    starts = offsets(scope, inputs if forward else outputs)
    by_column = forward and not is_symmetric

    def seed(lanes: ir.Value, i: ir.Value, lane: ir.Value) -> None:
        buffers.write(build.constant(1, types.element(lanes.type)), lanes, [i, lane])

    def fill(chunk: Chunk) -> None:
        for lanes, (first, end) in zip(chunk.seeds, pairwise(starts), strict=True):
            buffers.clear(lanes)
            chunk.each(first, end, partial(seed, lanes))

    def drain(chunk: Chunk) -> None:
        for k, block in enumerate(blocks):
            row, column = divmod(k, len(inputs))
            matrix = reshaped(block, [scope.size(outputs[row]), scope.size(inputs[column])])
            seeded, produced = (column, row) if by_column else (row, column)
            bounds = starts[seeded : seeded + 2]
            chunk.transfer(chunk.products[produced], matrix, bounds, by_column=by_column)

    in_chunks(sweep, width, starts[-1], fill, drain)
