"""A `linalg.generic` on buffers as a grid loop.

Each thread takes one point of the parallel loops, and runs the reductions. Where those points are
too few to fill a GPU, threads also share the reductions, and combine their parts atomically.
"""

from __future__ import annotations

from collections.abc import Sequence

from mlir import ir

from enzyme_mlir.backends.cuda import combiners
from enzyme_mlir.backends.cuda.combiners import Combiner
from enzyme_mlir.backends.cuda.grids import SERIAL_ITERATIONS, grid_loop
from enzyme_mlir.backends.cuda.sizes import product, unravel
from enzyme_mlir.codegen import generics
from enzyme_mlir.ir import buffers, build, rewrite, types, walk
from enzyme_mlir.ir.build import Extent

_WANTED_THREADS = 1 << 17
_LEAST_SHARE = 16
"""The fewest terms of a reduction that are worth a thread."""
_SECTOR_ELEMENTS = 8
"""So many neighbouring elements of four bytes fill the least that a GPU fetches."""


def spread(op: ir.Operation) -> None:
    static = generics.iterations(op, lambda buffer, axis: types.shape(buffer.type)[axis])
    count = product(static)
    if types.DYNAMIC not in static and isinstance(count, int) and count <= SERIAL_ITERATIONS:
        return
    with build.before(op):
        _Spreader(op).build()
    op.erase()


class _Spreader:
    def __init__(self, op: ir.Operation) -> None:
        self.op, self.maps, self.body = op, generics.maps(op), walk.body(op)
        self.inputs, self.outputs = walk.segments(op)
        self.extents: list[Extent] = generics.iterations(op, build.dim)
        written = [[*map(generics.loop_of, x.results)] for x in self.maps[len(self.inputs) :]]
        flags = generics.is_parallel(op)
        # In the order of an output's axes, so that adjacent threads write adjacent elements.
        self.parallel = [
            loop
            for loop in dict.fromkeys(written[0] if written else ())
            if loop is not None and flags[loop] and all(loop in axes for axes in written)
        ]
        self.serial = [loop for loop in range(len(flags)) if loop not in self.parallel]
        self.has_fixed_outputs = all(set(axes) <= set(self.parallel) for axes in written)

    def build(self) -> None:
        points = product([self.extents[loop] for loop in self.parallel])
        terms = product([self.extents[loop] for loop in self.serial])
        found = self._combiners()
        if found is None or (isinstance(terms, int) and terms < 2 * _LEAST_SHARE):
            grid_loop(points, self._whole)
            return
        wanted = build.arith("divui", _WANTED_THREADS, build.arith("maxui", points, 1))
        most = build.arith("divui", terms, _LEAST_SHARE)
        shares = build.arith("maxui", build.arith("minui", wanted, most), 1)
        if self._reduces_rows():
            shares = build.arith("maxui", shares, build.arith("minui", terms, _SECTOR_ELEMENTS))

        def part(iteration: ir.Value) -> None:
            if len(self.extents) - 1 in self.serial:
                point, first = unravel(iteration, [points, shares])
            else:
                first, point = unravel(iteration, [shares, points])
            self._part(self._ivs(point, self.parallel), first, terms, shares, found)

        grid_loop(build.arith("muli", points, shares), part)

    def _reduces_rows(self) -> bool:
        """Whether neighbouring points would read different rows of an input, each along its own."""
        inputs = ([*map(generics.loop_of, x.results)] for x in self.maps[: len(self.inputs)])
        last = len(self.extents) - 1
        return last in self.serial and any(
            axes[-1:] == [last] and not set(self.parallel[-1:]).isdisjoint(axes) for axes in inputs
        )

    def _combiners(self) -> list[Combiner] | None:
        found = []
        yielded = walk.terminator(self.body).operands
        for old, new in zip(list(self.body.arguments)[len(self.inputs) :], yielded, strict=True):
            op = walk.definer(new)
            if op is None or walk.users(old) != [op] or len(walk.users(new)) != 1:
                return None
            found.append(combiners.of_update(op, old))
        return None if None in found or not self.has_fixed_outputs else [x for x in found if x]

    def _ivs(self, position: ir.Value, loops: Sequence[int]) -> dict[int, ir.Value]:
        return dict(zip(loops, unravel(position, [self.extents[k] for k in loops]), strict=True))

    def _indices(self, operand: int, ivs: dict[int, ir.Value]) -> list[ir.Value]:
        rank = len(self.extents)
        known = [ivs[k] if k in ivs else build.index(0) for k in range(rank)]
        maps = (ir.AffineMap.get(rank, 0, [x]) for x in self.maps[operand].results)
        attributes = ({"map": ir.AffineMapAttr.get(map_)} for map_ in maps)
        return [build.value("affine.apply", known, types.index(), x) for x in attributes]

    def _places(self, ivs: dict[int, ir.Value]) -> list[tuple[ir.Value, list[ir.Value]]]:
        first = len(self.inputs)
        return [(x, self._indices(first + k, ivs)) for k, x in enumerate(self.outputs)]

    def _point(self, ivs: dict[int, ir.Value], old: Sequence[ir.Value]) -> list[ir.Value]:
        """Build the body at one point, and return the new outputs."""
        given = [
            buffers.load(x, self._indices(k, ivs)) if types.is_memref(x.type) else x
            for k, x in enumerate(self.inputs)
        ]
        block = ir.InsertionPoint.current.block
        new = rewrite.clone_block(self.body, [*given, *old])
        for index in (x for op in walk.ops(block) for x in walk.named(op, "linalg.index")):
            iv = ivs[ir.IntegerAttr(index.attributes["dim"]).value]
            new = [iv if x == index.result else x for x in new]
            rewrite.replace(index, [iv])
        return new

    def _whole(self, iteration: ir.Value) -> None:
        def nest(ivs: dict[int, ir.Value], loops: Sequence[int]) -> list[ir.Value]:
            if loops:
                inner = lambda i, _: nest({**ivs, loops[0]: i}, loops[1:])  # noqa: E731
                build.for_loop(0, self.extents[loops[0]], [], inner)
                return []
            places = self._places(ivs)
            new = self._point(ivs, [buffers.load(*place) for place in places])
            for value, place in zip(new, places, strict=True):
                buffers.write(value, *place)
            return []

        nest(self._ivs(iteration, self.parallel), self.serial)

    def _part(
        self,
        ivs: dict[int, ir.Value],
        first: ir.Value,
        terms: Extent,
        step: ir.Value,
        found: Sequence[Combiner],
    ) -> None:
        def term(position: ir.Value, totals: list[ir.Value]) -> list[ir.Value]:
            return self._point({**ivs, **self._ivs(position, self.serial)}, totals)

        starts = [
            x.identity(types.element(y.type)) for x, y in zip(found, self.outputs, strict=True)
        ]
        totals = build.for_loop(first, terms, starts, term, step).results
        for combiner, total, place in zip(found, totals, self._places(ivs), strict=True):
            combiner.atomically(total, *place)
