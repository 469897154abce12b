"""Loops that take many directions through a sweep, one chunk of lanes at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

from mlir import ir

from enzyme_mlir.dialect.requests import Mode
from enzyme_mlir.ir import buffers, build, types
from enzyme_mlir.ir.build import Extent
from enzyme_mlir.operators.problem import Part
from enzyme_mlir.operators.scope import Scope, copy, reshaped
from enzyme_mlir.operators.sweeps import Buffers, Sweep

_REGISTER_BYTES = 64


def full_width(parts: Sequence[Part]) -> int:
    """Return the lanes that fill a cache line, and so the widest vector register."""
    return _REGISTER_BYTES // max(part.slot.element.itemsize for part in parts)


def width_for(count: int | None, parts: Sequence[Part]) -> int:
    """Return a width for `count` directions. Up to two registers of them take one pass."""
    full = full_width(parts)
    return max(count, 1) if count is not None and count <= 2 * full else full


def repeat(
    lower: Extent, upper: Extent, body: Callable[[ir.Value], None], step: int = 1
) -> ir.Operation:
    def iteration(i: ir.Value, carries: list[ir.Value]) -> list[ir.Value]:
        body(i)
        return carries

    return build.for_loop(lower, upper, [], iteration, step)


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
        repeat(
            lower,
            upper,
            lambda i: body(build.arith("subi", i, first), build.arith("subi", i, self.start)),
        )


Step = Callable[[Chunk], None]


def in_chunks(
    sweep: Sweep, width: int, count: Extent, fill: Step, drain: Step, given_seeds: Buffers = ()
) -> None:
    """Without directions there is still one pass, for the value."""
    scope, ends = sweep.scope, sweep.subject.ends(sweep.mode)
    seeded = () if given_seeds else ends[0]
    with scope.scratch(seeded, width) as made, scope.scratch(ends[1], width) as products:
        seeds = given_seeds or made
        flat = [
            [reshaped(x, [scope.size(part), width]) for x, part in zip(*pair, strict=True)]
            for pair in ((seeds, ends[0]), (products, ends[1]))
        ]

        def one_pass(start: ir.Value) -> None:
            chunk = Chunk(start, width, *flat)
            fill(chunk)
            sweep(width, seeds, products)
            drain(chunk)

        repeat(0, build.arith("maxsi", count, 1), one_pass, width)


def converted(number: ir.Value, element: ir.Type) -> ir.Value:
    """Return a float as another type of float."""
    if number.type == element:
        return number
    f64 = ir.F64Type.get()
    number = number if number.type == f64 else build.value("arith.extf", [number], f64)
    return number if element == f64 else build.value("arith.truncf", [number], element)


def _move(source: ir.Value, at: Buffers, target: ir.Value, to: Buffers) -> None:
    buffers.write(converted(buffers.load(source, at), types.element(target.type)), target, to)


def one_product(sweep: Sweep, seeds: Buffers, products: Buffers) -> None:
    """Take one direction through, and leave its seeds as they are."""
    is_used_up = sweep.mode is Mode.REVERSE and sweep.subject.in_place
    with sweep.scope.scratch(sweep.subject.ends(sweep.mode)[0] if is_used_up else ()) as copies:
        for seed, private in zip(seeds, copies, strict=False):
            copy(seed, private)
        sweep(1, copies or seeds, products)


def many_products(sweep: Sweep, width: int, seeds: Buffers, products: Buffers) -> None:
    """Take through the directions that the first dimension of the seeds lists."""
    count = build.dim(seeds[0], 0)

    def transfer(chunk: Chunk, lanes: ir.Value, batch: ir.Value, inwards: bool) -> None:
        rows = reshaped(batch, [count, build.dim(lanes, 0)])

        def element(i: ir.Value, row: ir.Value, lane: ir.Value) -> None:
            ends = (rows, [row, i]), (lanes, [i, lane])
            _move(*ends[not inwards], *ends[inwards])

        size = build.dim(lanes, 0)
        repeat(0, size, lambda i: chunk.each(0, count, lambda row, lane: element(i, row, lane)))

    def fill(chunk: Chunk) -> None:
        for lanes, batch in zip(chunk.seeds, seeds, strict=True):
            buffers.clear(lanes)
            transfer(chunk, lanes, batch, inwards=True)

    def drain(chunk: Chunk) -> None:
        for lanes, batch in zip(chunk.products, products, strict=True):
            transfer(chunk, lanes, batch, inwards=False)

    in_chunks(sweep, width, count, fill, drain)


def offsets(scope: Scope, parts: Sequence[Part]) -> list[Extent]:
    """Return where each part starts if all are laid end to end, and where the last one ends."""
    first: Extent = 0
    sizes = map(scope.size, parts)
    return list(accumulate(sizes, lambda a, b: build.arith("addi", a, b), initial=first))


def dense_matrix(sweep: Sweep, width: int, blocks: Buffers) -> None:
    """Take every unit direction through. `blocks` go by output, and then by input."""
    scope, forward = sweep.scope, sweep.mode is Mode.FORWARD
    inputs, outputs = sweep.subject.ends(Mode.FORWARD)
    starts = offsets(scope, inputs if forward else outputs)

    def seed(chunk: Chunk, k: int) -> None:
        lanes = chunk.seeds[k]
        buffers.clear(lanes)
        one = build.constant(1, types.element(lanes.type))
        chunk.each(starts[k], starts[k + 1], lambda i, lane: buffers.write(one, lanes, [i, lane]))

    def store(chunk: Chunk, output: int, input_: int) -> None:
        sizes = [scope.size(outputs[output]), scope.size(inputs[input_])]
        block = reshaped(blocks[output * len(inputs) + input_], sizes)
        k, lanes = (input_, chunk.products[output]) if forward else (output, chunk.products[input_])

        def element(i: ir.Value) -> None:
            chunk.each(
                starts[k],
                starts[k + 1],
                lambda j, lane: _move(lanes, [i, lane], block, [i, j] if forward else [j, i]),
            )

        repeat(0, build.dim(lanes, 0), element)

    def fill(chunk: Chunk) -> None:
        for k in range(len(chunk.seeds)):
            seed(chunk, k)

    def drain(chunk: Chunk) -> None:
        for k in range(len(blocks)):
            store(chunk, *divmod(k, len(inputs)))

    in_chunks(sweep, width, starts[-1], fill, drain)
