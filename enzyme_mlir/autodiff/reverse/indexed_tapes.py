"""Tapes that are allocated once, before a nest of counted loops, and have an axis for each loop.

                                     tape = alloc(n, n - 1)
    for i < n, j < i:        ==>     for i < n, j < i:
      v = ...                          tape[i, j] = v = ...

An axis is as long as its loop ever is, so a triangle leaves half of its tape unused. Each further
triangular loop would waste more. So the rows of such a nest lie end to end, and a dry run of the
outer loops notes where each starts: `tape[start[i, j] + k]`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from mlir import ir

from enzyme_mlir.analysis.dependences.model import Model, Scope
from enzyme_mlir.analysis.extrema import builder_for, can_build, greatest, least
from enzyme_mlir.analysis.indices import Element
from enzyme_mlir.analysis.joins import LOOPS, Range, controls
from enzyme_mlir.analysis.polynomial_builder import PolynomialBuilder
from enzyme_mlir.analysis.polynomials import ONE, ZERO, Polynomial
from enzyme_mlir.ir import buffers, build, remarks, types, walk

Nest = tuple[ir.Operation, ...]
"""Loops, each inside the one before."""


@dataclass
class Layout:
    """Where each iteration of a nest has its entry."""

    extents: list[build.Extent]
    origins: list[ir.Value | None]
    """For a loop that is indexed by its induction variable, the least value of that."""
    order: list[int]
    """The loop of each axis."""
    starts: ir.Value | None = None
    """If rows lie end to end, where that of each iteration of the outer loops starts."""

    def place(self, ivs: Sequence[ir.Value], iterations: Sequence[ir.Value]) -> list[ir.Value]:
        """Build the indices of an entry."""
        indices = [
            x
            if origin is None
            else build.arith("subi", build.cast_integer(iv, types.index()), origin)
            for iv, x, origin in zip(ivs, iterations, self.origins, strict=True)
        ]
        if self.starts is None:
            return [indices[loop] for loop in self.order]
        rank = len(types.shape(self.starts.type))
        start = buffers.load(self.starts, indices[:rank])
        return [build.arith("addi", start, indices[rank]), *indices[rank + 1 :]]


class IndexedTapes:
    """Those of the function with this `entry` block. They need it to hold both sweeps."""

    def __init__(self, model: Model, entry: ir.Block, is_combined: bool) -> None:
        self.model, self._entry = model, entry
        self._nests: dict[ir.Block, Nest | None] = {entry: () if is_combined else None}
        self.layout = cache(self._lay_out)
        self.buffers: dict[ir.Value, None] = {}
        """All that were allocated. No element of one is written twice."""

    def nest(self, block: ir.Block) -> Nest | None:
        """Return the loops around `block`, if a tape for them all can be allocated first."""
        if block not in self._nests:
            owner = block.owner.operation
            outer, self._nests[block] = self.nest(owner.block), None
            if owner.name == "scf.if":
                self._nests[block] = outer
            elif outer is not None and owner.name == "scf.for" and self._is_counted(owner, outer):
                self._nests[block] = (*outer, owner)
        return self._nests[block]

    def _is_counted(self, loop: ir.Operation, outer: Nest) -> bool:
        if not outer:
            return loop.block == self._entry
        # A loop that never runs may have any step, and one in a branch may run seldom.
        if loop.parent != outer[-1] or (walk.constant_int(loop.operands[2]) or 0) <= 0:
            return False
        if self._is_rectangular(loop):
            return True
        return (most := self.most_iterations(loop)) is not None and can_build(most, outer[0])

    def _is_rectangular(self, loop: ir.Operation) -> bool:
        return all(walk.block_of(x) == self._entry for x in controls(loop)[:2])

    def most_iterations(self, loop: ir.Operation, depth: int = 0) -> Polynomial | None:
        """Bound the trip count of `loop`, in symbols that vary in at most `depth` scopes."""
        scope = self.scope(loop)
        if not scope.spans or (scope.spans[0].step.constant or 0) <= 0:
            return None
        _, lower, upper, step = scope.spans[0]
        length = greatest(self.model, upper - lower, scope, depth)
        return length and self._count(length, step)

    def _count(self, length: Polynomial, step: Polynomial) -> Polynomial:
        return self.model.apply("ceildivsi", self.model.apply("maxsi", length, ZERO), step)

    def scope(self, loop: ir.Operation) -> Scope:
        return self.model.scope(walk.body(loop))

    def allocate(
        self, nest: Nest, extents: Sequence[build.Extent], element: ir.Type, is_tensor: bool = False
    ) -> ir.Value:
        """Allocate here a tape whose entries have these extents. Those of a tensor come first."""
        outer = self.layout(nest).extents
        name = "memref.alloc" if outer or extents else "memref.alloca"
        lanes, axes = (extents, outer) if is_tensor else ([], [*outer, *extents])
        tape = buffers.allocate_lanes(lanes, axes, element, name)
        self.buffers[tape] = None
        return tape

    def place(self, nest: Nest) -> list[ir.Value]:
        """Build, in the forward sweep, the indices of the current iteration's entry."""
        ivs = [walk.body(loop).arguments[0] for loop in nest]
        iterations = [Range.of(loop).iteration(iv) for loop, iv in zip(nest, ivs, strict=True)]
        return self.layout(nest).place(ivs, iterations)

    def extent(self, value: Polynomial, block: ir.Block) -> build.Extent:
        known = value.constant
        return builder_for(self.model, block, [value]).number(value) if known is None else known

    def _lay_out(self, nest: Nest) -> Layout:
        """Build here what the layout needs."""
        layout = Layout([], [], list(range(len(nest))))
        triangular = [depth for depth, loop in enumerate(nest) if self._is_triangular(loop)]
        counted = nest[: triangular[-1] + 1] if len(triangular) > 1 else ()
        spans = [span for loop in counted for span in self.scope(loop).spans]
        is_packed = 0 < len(spans) == len(counted) and all(
            can_build(x, nest[0]) for span in spans for x in span
        )
        for loop in nest:
            most = None if self._is_rectangular(loop) else self.most_iterations(loop)
            count = Range.of(loop).count() if most is None else self.extent(most, self._entry)
            layout.extents.append(count)
            layout.origins.append(None if most is None or is_packed else self._origin(loop, nest))
        if is_packed:
            layout.starts = buffers.allocate(layout.extents[: len(counted) - 1], types.index())
            self.buffers[layout.starts] = None
            builder = builder_for(self.model, self._entry, [x for span in spans for x in span])
            with remarks.scaffolding(nest[0]):
                total = self._dry_run(counted, builder, layout.starts, [], build.index(0))
            layout.extents[: len(counted)] = [total]
        elif len(nest) > 1 and len(walk.named(nest[-1], *LOOPS)) == 1:
            layout.order.append(layout.order.pop(self._along_rows(nest)))
            layout.extents = [layout.extents[loop] for loop in layout.order]
        return layout

    def _along_rows(self, nest: Nest) -> int:
        """Return the loop for the last axis: the innermost, unless that only walks down columns.

        The back end then runs another in lanes or innermost, and finds the tape laid out for it.
        """
        ivs = [x.symbol for loop in nest for x in self.scope(loop).ivs.values()]
        elements = filter(None, map(Element.of, walk.ops(walk.body(nest[-1]))))
        subscripts = [list(map(self.model.of, x.indices)) for x in elements if x.indices]
        if len(ivs) < len(nest) or not any(ivs[-1] in x.symbols for y in subscripts for x in y):
            return -1
        votes = [sum(iv in x[-1].symbols for x in subscripts) for iv in ivs]
        return -1 if votes[-1] else max(range(len(nest)), key=lambda loop: (votes[loop], loop))

    def _is_triangular(self, loop: ir.Operation) -> bool:
        """Whether the trip count keeps growing or falling, unlike that of a band or a tile."""
        spans = [] if self._is_rectangular(loop) else self.scope(loop).spans
        varying = [x for span in spans for x in (span.upper - span.lower).symbols if x.depth]
        return bool(varying) and not any(x.operation in ("minsi", "maxsi") for x in varying)

    def _origin(self, loop: ir.Operation, nest: Nest) -> ir.Value | None:
        """Rows that all end together are aligned at their ends, so that subscripts have no skew."""
        scope = self.scope(loop)
        _, lower, upper, step = scope.spans[0]
        first = least(self.model, lower, scope, 0) if step == ONE else None
        if first is None or not can_build(first, nest[0]):
            return None
        is_aligned = self.most_iterations(loop) == self._count(upper - first, step)
        return build.index(self.extent(first, self._entry)) if is_aligned else None

    def _dry_run(
        self,
        nest: Nest,
        builder: PolynomialBuilder,
        starts: ir.Value,
        outer: list[ir.Value],
        total: ir.Value,
    ) -> ir.Value:
        """Fill `starts` for the `outer` iterations, and add the entries of `nest` to `total`."""
        span = self.scope(nest[0]).spans[0]
        if len(nest) == 1:
            buffers.write(total, starts, outer)
            count = self._count(span.upper - span.lower, span.step)
            return build.arith("addi", total, builder.number(count))
        iterations = Range(*map(builder.number, span[1:]))

        def body(iv: ir.Value, totals: list[ir.Value]) -> list[ir.Value]:
            builder.learn(span.value, iv)
            place = [*outer, iterations.iteration(iv)]
            return [self._dry_run(nest[1:], builder, starts, place, totals[0])]

        lower, upper, step = iterations.lower, iterations.upper, iterations.step
        return build.for_loop(lower, upper, [total], body, step).result
