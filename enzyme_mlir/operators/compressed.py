"""The loops of a sparse matrix: seeding colours, picking out entries, and a check of the pattern.

Here a column is what is seeded and a row is what has a product, as in forward mode. An entry that
the pattern lacks either shows as a *stray* nonzero among the products that are not picked, or is
added to an entry of its row and colour. For that case one more lane is seeded with minus a weight
for each column, and its product must cancel the weighted sum of the row's entries.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np
from mlir import ir

from enzyme_mlir.codegen.bounds.check_placement import IN_BOUNDS
from enzyme_mlir.dialect.requests import Mode
from enzyme_mlir.ir import buffers, build, floats, types
from enzyme_mlir.operators import chunks
from enzyme_mlir.operators.chunks import Chunk
from enzyme_mlir.operators.colouring import Colouring
from enzyme_mlir.operators.scope import reshaped
from enzyme_mlir.operators.wrapper import Wrapper
from enzyme_mlir.runtime.arguments import Array


def _index(table: ir.Value, i: ir.Value) -> ir.Value:
    return build.cast_integer(buffers.load(table, [i]), types.index(), unsigned=True)


def _add(a: ir.Value, b: ir.Value) -> ir.Value:
    return build.value("arith.addf", [a, b])


def _absolute(number: ir.Value) -> ir.Value:
    return build.value("math.absf", [number])


def _number(buffer: ir.Value, at: Sequence[build.Extent], element: ir.Type) -> ir.Value:
    return floats.resize(buffers.load(buffer, at), element)


def _flattened(lanes: ir.Value) -> ir.Value:
    return reshaped(lanes, [build.product(build.dims(lanes))])


class CompressedMatrix:
    """What is the same on every call is a table, if one chunk takes all directions."""

    def __init__(self, wrapper: Wrapper, mode: Mode, colouring: Colouring, width: int) -> None:
        self._table, self._sweep = wrapper.table, wrapper.sweep(mode)
        (self._data,) = wrapper.products
        self._colouring, self._width = colouring, width
        self._element = types.element(self._data.type)
        self._is_one_chunk = colouring.directions <= width
        self._entries = colouring.entries(width)

    def build(self, limits: Array) -> list[ir.Value]:
        """Write the entries. Return how many rows are in doubt, and the disagreement of each.

        `limits` are those of a `PatternCheck`.
        """
        sweep, colouring = self._sweep, self._colouring
        (seeded,), (produced,) = sweep.subject.ends(sweep.mode)
        rows, self._limits = sweep.scope.size(produced), self._table(limits)
        self._doubted = buffers.allocate([], types.index(), "memref.alloca")
        self._disagreements = buffers.allocate([rows], self._element)
        carried = 0 if self._is_one_chunk else 2
        self._totals = [buffers.allocate([rows], self._element) for _ in range(carried)]
        seeds = []
        if self._is_one_chunk and sweep.mode is Mode.FORWARD:
            table = self._table(colouring.seeds(self._width, seeded.slot.element))
            lanes = [self._width] * (self._width > 1)
            seeds = [reshaped(table, [*sweep.scope.extents[seeded], *lanes])]
        fill = (lambda _: None) if seeds else self._fill
        chunks.in_chunks(sweep, self._width, colouring.directions, fill, self._drain, seeds)
        return [buffers.load(self._doubted, []), self._disagreements]

    def _directions(self, chunk: Chunk) -> list[ir.Value]:
        start = 0 if self._is_one_chunk else chunk.start
        return [build.arith("addi", start, lane) for lane in range(self._width)]

    def _is_check(self, direction: ir.Value) -> ir.Value:
        return build.cmpi("eq", direction, build.index(self._colouring.count))

    def _fill(self, chunk: Chunk) -> None:
        (lanes,), colouring = chunk.seeds, self._colouring
        element, directions = types.element(lanes.type), self._directions(chunk)
        colours, weights = map(self._table, (colouring.colours, -colouring.weights))
        zero, one = build.constant(0, element), build.constant(1, element)

        def column(i: ir.Value) -> None:
            colour = _index(colours, i)
            weight = _number(weights, [i], element) if colouring.weighs else zero
            for lane, direction in enumerate(directions):
                unit = build.select(build.cmpi("eq", colour, direction), one, zero)
                seed = build.select(self._is_check(direction), weight, unit)
                buffers.write(seed, lanes, [i, build.index(lane)])

        build.each(0, build.dim(lanes, 0), 1, column)

    def _drain(self, chunk: Chunk) -> None:
        (lanes,), entries, table = chunk.products, self._entries, self._table
        flat, sources, bounds = _flattened(lanes), table(entries.sources), table(entries.bounds)
        number = build.arith("divui", chunk.start, self._width)
        first, end = (_index(bounds, build.arith("addi", number, k)) for k in (0, 1))

        def each_entry(body: Callable[[ir.Value, ir.Value], object]) -> None:
            loop = build.each(first, end, 1, lambda k: body(k, _index(sources, k)))
            loop.attributes[IN_BOUNDS] = ir.UnitAttr.get()

        def pick(k: ir.Value, source: ir.Value) -> None:
            target = k if self._is_one_chunk else _index(table(entries.targets), k)
            buffers.write(_number(flat, [source], self._element), self._data, [target])

        each_entry(pick)
        # The weight of each product that is an entry, and zero for the others.
        if self._is_one_chunk:
            dense = np.zeros(self._colouring.pattern.shape[0] * self._width, entries.weights.dtype)
            dense[entries.sources] = entries.weights
            weights = reshaped(table(dense), build.dims(lanes))
        else:
            listed = table(entries.weights)
            weights = buffers.allocate(build.dims(lanes), types.element(listed.type))
            buffers.clear(weights)
            spread = _flattened(weights)
            each_entry(lambda k, source: buffers.write(buffers.load(listed, [k]), spread, [source]))
        self._weigh(lanes, weights, self._directions(chunk))

    def _weigh(self, lanes: ir.Value, weights: ir.Value, directions: list[ir.Value]) -> None:
        """Find each row's disagreement so far: its weighted sum, relative to that of the moduli."""
        zero, one = build.constant(0, self._element), build.constant(1, self._element)
        is_first = build.cmpi("eq", directions[0], build.index(0))
        limit, least_size, penalty = (_number(self._limits, [k], self._element) for k in range(3))

        def total(terms: list[ir.Value], which: int, i: ir.Value) -> ir.Value:
            if self._is_one_chunk:
                return reduce(_add, terms)
            earlier = build.select(is_first, zero, buffers.load(self._totals[which], [i]))
            buffers.write(found := reduce(_add, terms, earlier), self._totals[which], [i])
            return found

        def row(i: ir.Value, counts: list[ir.Value]) -> list[ir.Value]:
            terms, has_stray = [], build.constant(0, types.integer(1))
            for lane, direction in enumerate(directions):
                at = [i, build.index(lane)]
                number = _number(lanes, at, self._element)
                weight = _number(weights, at, self._element)
                weight = build.select(self._is_check(direction), one, weight)
                terms += [build.value("arith.mulf", [number, weight])] * self._colouring.weighs
                tests = build.cmpf("oeq", weight, zero), build.cmpf("une", number, zero)
                has_stray = build.arith("ori", has_stray, build.arith("andi", *tests))
            size = total([least_size, *map(_absolute, terms)], 0, i)
            sum_ = total([build.select(has_stray, penalty, zero), *terms], 1, i)
            ratio = build.value("arith.divf", [_absolute(sum_), size])
            buffers.write(ratio, self._disagreements, [i])
            is_beyond = build.cast_integer(build.cmpf("ugt", ratio, limit), types.index(), True)
            return [build.arith("addi", counts[0], is_beyond)]

        doubted = build.for_loop(0, build.dim(lanes, 0), [build.index(0)], row).result
        buffers.write(doubted, self._doubted)
