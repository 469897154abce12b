"""A `linalg.generic` on buffers as a grid loop.

    linalg.generic ins(%x) outs(%y)     ==>     scf.for %k = 0 to %points { ... } {enzyme.grid}

Each thread takes one point of the parallel loops, and runs the reductions. Where those points are
too few to fill a GPU, threads also share the reductions, and combine their parts atomically.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from mlir import ir

from enzyme_mlir.analysis.joins import BLOCKS_MARK
from enzyme_mlir.analysis.reductions import Reduction, Step
from enzyme_mlir.codegen import llvm_accesses
from enzyme_mlir.codegen.grids.grid_loops import (
    GRID,
    SERIAL_ITERATIONS,
    THREADS,
    functions,
    grid_loop,
    remark_serial,
    unravel,
)
from enzyme_mlir.codegen.loops.transfers import TRANSFERS
from enzyme_mlir.codegen.parallel.carries import has_atomics
from enzyme_mlir.codegen.target import Target
from enzyme_mlir.dialect.mlir_passes import run_passes
from enzyme_mlir.ir import buffers, build, linalg, rewrite, types, walk
from enzyme_mlir.ir.build import Extent
from enzyme_mlir.ir.linalg import Generic, Operand
from enzyme_mlir.ir.symbols import is_public

COPY_IN, COPY_OUT = "enzyme.copy_in", "enzyme.copy_out"
"""Mark a `memref.copy` that begins an iteration, into its own buffer, and one that ends it, out of
that. A back end lowers these itself.

Only the offset of the other buffer differs between iterations. What precedes a copy in has no
effect, but for checks.
"""

_LEAST_SHARE = 16
"""The fewest terms of a reduction that are worth a thread."""


def linalg_to_grids(module: ir.Operation, target: Target) -> None:
    """Make loops of all linalg ops and copies: grids, if they are not one thread's work already.

    That of a private function is, unless it is the body of a grid of blocks.
    """
    run_passes(module, "canonicalize", "convert-vector-to-scf{full-unroll}")
    rewrite.apply(
        module,
        {"memref.copy": _copy, "memref.expand_shape": llvm_accesses.expand_shape, **TRANSFERS},
    )
    run_passes(module, "linalg-generalize-named-ops")
    for function in functions(module):
        in_block = BLOCKS_MARK in function.attributes
        for op in walk.named(function, linalg.GENERIC) if in_block or is_public(function) else ():
            outer = (x for x in walk.ancestors(op) if x != function)
            is_taken = any(
                x.name == op.name or GRID in x.attributes or THREADS in x.attributes for x in outer
            )
            if not is_taken and not any(types.is_tensor(x.type) for x in op.operands):
                _spread(op, THREADS if in_block else GRID, target)
    run_passes(module, "convert-linalg-to-loops", "expand-strided-metadata", "lower-affine", "cse")


def is_iteration_copy(op: ir.Operation) -> bool:
    return COPY_IN in op.attributes or COPY_OUT in op.attributes


def _copy(op: ir.Operation) -> list[ir.Value] | None:
    if is_iteration_copy(op) or any(types.is_unranked(x.type) for x in op.operands):
        return None
    linalg.elementwise([op.operands[0]], op.operands[1], lambda elements: elements[0])
    return []


def _spread(op: ir.Operation, mark: str, target: Target) -> None:
    generic = Generic(op)
    static = generic.static_trip_counts
    if types.DYNAMIC not in static and (count := math.prod(static)) <= SERIAL_ITERATIONS:
        remark_serial(op, f"{count} iterations are too few for a launch")
        return
    with build.before(op):
        _Spreader(generic).build(mark, target)
    op.erase()


class _Spreader:
    def __init__(self, generic: Generic) -> None:
        self.generic = generic
        self.extents: list[Extent] = generic.trip_counts(build.dim)
        written, reduces = [x.loops for x in generic.outputs], generic.reductions
        # In the order of an output's axes, so that adjacent threads write adjacent elements.
        self.parallel = [
            loop
            for loop in dict.fromkeys(written[0] if written else ())
            if loop is not None and not reduces[loop] and all(loop in axes for axes in written)
        ]
        self.serial = [loop for loop in range(generic.rank) if loop not in self.parallel]
        self.has_fixed_outputs = all(set(axes) <= set(self.parallel) for axes in written)

    def build(self, mark: str, target: Target) -> None:
        points = build.product([self.extents[loop] for loop in self.parallel])
        terms = build.product([self.extents[loop] for loop in self.serial])
        found = self._reductions()
        if found is None or (isinstance(terms, int) and terms < 2 * _LEAST_SHARE):
            grid_loop(points, self._whole, mark)
            return
        wanted = build.arith("divui", target.grid, build.arith("maxui", points, 1))
        most = build.arith("divui", terms, _LEAST_SHARE)
        shares = build.arith("maxui", build.arith("minui", wanted, most), 1)
        if self._reduces_rows():
            line = target.cache_line_bytes // 4  # So many neighbours fill what one access fetches.
            shares = build.arith("maxui", shares, build.arith("minui", terms, line))

        def part(iteration: ir.Value) -> None:
            if len(self.extents) - 1 in self.serial:
                point, first = unravel(iteration, [points, shares])
            else:
                first, point = unravel(iteration, [shares, points])
            self._part(self._ivs(point, self.parallel), first, terms, shares, found)

        grid_loop(build.arith("muli", points, shares), part, mark)

    def _reduces_rows(self) -> bool:
        """Whether neighbouring points would read different rows of an input, each along its own."""
        inputs = (x.loops for x in self.generic.inputs)
        last = len(self.extents) - 1
        return last in self.serial and any(
            axes[-1:] == [last] and not set(self.parallel[-1:]).isdisjoint(axes) for axes in inputs
        )

    def _reductions(self) -> list[Reduction] | None:
        """Return how each output is reduced, if threads can share that work."""
        steps = [*map(Step.between, self.generic.previous, self.generic.yields)]
        found = [x.kind for x in steps if x is not None and has_atomics(x.total.type)]
        return found if len(found) == len(steps) and self.has_fixed_outputs else None

    def _ivs(self, position: ir.Value, loops: Sequence[int]) -> dict[int, ir.Value]:
        return dict(zip(loops, unravel(position, [self.extents[k] for k in loops]), strict=True))

    def _place(self, operand: Operand, ivs: dict[int, ir.Value]) -> tuple[ir.Value, list[ir.Value]]:
        rank = len(self.extents)
        known = [ivs[k] if k in ivs else build.index(0) for k in range(rank)]
        maps = (ir.AffineMap.get(rank, 0, [x]) for x in operand.map.results)
        attributes = ({"map": ir.AffineMapAttr.get(map_)} for map_ in maps)
        return operand.value, [
            build.value("affine.apply", known, types.index(), x) for x in attributes
        ]

    def _point(self, ivs: dict[int, ir.Value], old: Sequence[ir.Value]) -> list[ir.Value]:
        """Move the body here, for one point, and return the new outputs."""
        given = [
            buffers.load(*self._place(x, ivs)) if types.is_memref(x.value.type) else x.value
            for x in self.generic.inputs
        ]
        for index in walk.named(self.generic.op, "linalg.index"):
            rewrite.replace(index, [ivs[ir.IntegerAttr(index.attributes["dim"]).value]])
        return rewrite.move_block(self.generic.body, [*given, *old])

    def _whole(self, iteration: ir.Value) -> None:
        ivs = self._ivs(iteration, self.parallel)

        def update(serial: list[ir.Value], _: list[ir.Value]) -> list[ir.Value]:
            ivs.update(zip(self.serial, serial, strict=True))
            places = [self._place(x, ivs) for x in self.generic.outputs]
            new = self._point(ivs, [buffers.load(*place) for place in places])
            for value, place in zip(new, places, strict=True):
                buffers.write(value, *place)
            return []

        build.loop_nest([self.extents[loop] for loop in self.serial], [], update)

    def _part(
        self,
        ivs: dict[int, ir.Value],
        first: ir.Value,
        terms: Extent,
        step: ir.Value,
        found: Sequence[Reduction],
    ) -> None:
        def term(position: ir.Value, totals: list[ir.Value]) -> list[ir.Value]:
            return self._point({**ivs, **self._ivs(position, self.serial)}, totals)

        starts = [x.identity(y.type) for x, y in zip(found, self.generic.previous, strict=True)]
        totals = build.for_loop(first, terms, starts, term, step).results
        for reduction, total, output in zip(found, totals, self.generic.outputs, strict=True):
            reduction.atomically(total, *self._place(output, ivs))
