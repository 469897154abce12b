"""Reductions over buffers that reuse their inputs, such as matrix products, in register tiles.

The output is cut into tiles of a few rows by one long vector, and a tile stays in registers while
the reduction loops run. An input that all rows share is first copied to a contiguous panel. Each
output element sees the same operations in the same order as in the plain loops.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.backends.cpu import cells, generic
from enzyme_mlir.backends.cpu.cells import Cells
from enzyme_mlir.ir import buffers, build, types, walk
from enzyme_mlir.ir.build import Extent

_VECTOR_BITS = 2048
_TILE_BITS = 4 * _VECTOR_BITS
_MAX_ROWS = 8
_MIN_POINTS = 4096
_MAX_BODY_OPS = 8

Counters = Mapping[int, ir.Value]
_Step = Callable[[Counters, list[ir.Value]], Sequence[ir.Value]]


@dataclass(frozen=True)
class _Plan:
    """The loop that runs along the vectors, the one that runs across rows, and the others."""

    along: int
    across: int
    outer: list[int]
    inner: list[int]
    """Parallel loops that leave the panels as they are, and so run after those are filled."""
    reduced: list[int]


def tile(op: ir.Operation) -> list[ir.Value] | None:
    """Build the tiled loops for a generic on buffers, if it has the reuse to gain from them."""
    plan = _plan(op)
    if plan is None:
        return None
    _Tiling(op, plan).build()
    return []


def fits(op: ir.Operation) -> bool:
    return _plan(op) is not None


def _coefficients(map_: ir.AffineMap) -> list[list[int]]:
    """Return for each index of a linear map its factor for each loop, and then its constant."""
    points = np.eye(map_.n_dims, map_.n_dims + 1, dtype=np.int64)
    values = [
        np.broadcast_to(generic.evaluate(x, list(points)), len(points) + 1) for x in map_.results
    ]
    return [[*(row[:-1] - row[-1]).tolist(), int(row[-1])] for row in values]


def static_stride(buffer: ir.Value, map_: ir.AffineMap, loop: int) -> int:
    """Return how many cells a step of `loop` moves in `buffer`, which may be `DYNAMIC`."""
    factors = (row[loop] for row in _coefficients(map_))
    terms = list(map(types.times, factors, types.layout(buffer.type).strides))
    return types.DYNAMIC if types.DYNAMIC in terms else sum(terms)


def _plan(op: ir.Operation) -> _Plan | None:
    indexing, is_parallel = generic.maps(op), generic.is_parallel(op)
    (inputs, outputs), body = walk.segments(op), walk.ops(walk.body(op))[:-1]
    parallel = [loop for loop, flag in enumerate(is_parallel) if flag]
    reduced = [loop for loop, flag in enumerate(is_parallel) if not flag]
    order = [generic.loop_of(expression) for expression in indexing[-1].results]
    if (
        len(outputs) != 1
        or not reduced
        or len(order) != len(parallel)
        or set(order) != set(parallel)
        or not all(types.is_memref(x.type) and cells.is_packed(x.type) for x in op.operands)
        or any("div" in str(map_) or "mod" in str(map_) for map_ in indexing)
        or len(body) > _MAX_BODY_OPS
        or not generic.is_scalar_arithmetic(walk.body(op))
        or not all(map(behaviour.is_speculatable, body))
    ):
        return None
    trips = generic.trips(op, lambda operand, axis: types.shape(operand.type)[axis])
    if types.DYNAMIC not in trips and math.prod(trips) < _MIN_POINTS:
        return None
    strides = dict(zip(order, types.layout(outputs[0].type).strides, strict=True))
    long = [loop for loop in parallel if trips[loop] != 1]
    along = next((loop for loop in long if strides[loop] == 1), None)
    if along is None:
        return None
    factors = [_coefficients(map_) for map_ in indexing[: len(inputs)]]
    vectors = [rows for rows in factors if any(row[along] for row in rows)]
    sharing = [x for x in long if x != along and not any(y[x] for rows in vectors for y in rows)]
    if not sharing:
        return None
    outer = [x for x in parallel if x != along and x not in sharing]
    return _Plan(along, sharing[-1], outer, sharing[:-1], reduced)


@dataclass(frozen=True)
class Operand:
    """Where an operand's element lies for given loop counters."""

    memory: ir.Value
    offset: Extent
    strides: list[Extent]
    """For each loop."""

    @staticmethod
    def of(buffer: ir.Value, map_: ir.AffineMap) -> Operand:
        whole = Cells.of(buffer)
        sums: list[Extent] = [*[0] * map_.n_dims, whole.offset]
        for factors, stride in zip(_coefficients(map_), whole.strides, strict=True):
            sums = [
                cells.add(x, cells.multiply(k, stride)) for x, k in zip(sums, factors, strict=True)
            ]
        return Operand(whole.memory, sums[-1], sums[:-1])

    def has_stride(self, loop: int, wanted: int) -> bool:
        return isinstance(stride := self.strides[loop], int) and stride == wanted

    def at(self, counters: Counters) -> list[ir.Value]:
        offset = self.offset
        for loop, counter in counters.items():
            offset = cells.add(offset, cells.multiply(counter, self.strides[loop]))
        return [self.memory, build.index(offset)]


class _Tiling:
    def __init__(self, op: ir.Operation, plan: _Plan) -> None:
        self.body, self.plan = walk.body(op), plan
        self.trips = generic.trips(op, build.dim)
        *self.inputs, self.output = map(Operand.of, op.operands, generic.maps(op))
        bits = max(cells.width(operand.type) for operand in op.operands)
        along, across = self.trips[plan.along], self.trips[plan.across]
        self.length = _VECTOR_BITS // bits
        if isinstance(along, int):
            self.length = min(self.length, 1 << (along - 1).bit_length())
        self.rows = min(_MAX_ROWS, _TILE_BITS // (self.length * bits))
        if isinstance(across, int):
            self.rows = min(self.rows, max(across, 1))

    def build(self) -> None:
        extents = [self.trips[loop] for loop in self.plan.reduced]
        panels = {
            position: buffers.allocate([*extents, self.length], types.cell(operand.memory.type))
            for position, operand in enumerate(self.inputs)
            if not operand.has_stride(self.plan.along, 0)
        }
        loops = [*self.plan.outer, self.plan.along]
        self._nest(loops, {}, [], lambda counters, _: self._strip(counters, panels))
        for panel in panels.values():
            buffers.free(panel)

    def _nest(
        self, loops: Sequence[int], counters: Counters, inits: list[ir.Value], step: _Step
    ) -> Sequence[ir.Value]:
        if not loops:
            return step(counters, inits)
        loop, *inner = loops
        stride = {self.plan.along: self.length, self.plan.across: self.rows}.get(loop, 1)

        def body(counter: ir.Value, carries: list[ir.Value]) -> Sequence[ir.Value]:
            return self._nest(inner, {**counters, loop: counter}, carries, step)

        return list(build.for_loop(0, self.trips[loop], inits, body, stride).results)

    def _in_panel(self, panel: ir.Value, counters: Counters) -> list[ir.Value]:
        return [panel, *(counters[loop] for loop in self.plan.reduced), build.index(0)]

    def _load(self, operand: Operand, counters: Counters, mask: ir.Value) -> ir.Value:
        unused = build.constant(0, cells.flat_vector(self.length, types.cell(operand.memory.type)))
        if operand.has_stride(self.plan.along, 1):
            return build.value(
                "vector.maskedload", [*operand.at(counters), mask, unused], unused.type
            )
        stride = cells.splat(build.index(operand.strides[self.plan.along]), self.length)
        offsets = build.arith("muli", cells.index_vector(np.arange(self.length)), stride)
        return build.value(
            "vector.gather", [*operand.at(counters), offsets, mask, unused], unused.type
        )

    def _strip(self, counters: Counters, panels: dict[int, ir.Value]) -> list[ir.Value]:
        """Fill the panels for one vector's width of the output, and compute its tiles."""
        left = build.arith("subi", self.trips[self.plan.along], counters[self.plan.along])
        mask = build.value(
            "vector.create_mask", [left], cells.flat_vector(self.length, types.integer(1))
        )

        def pack(counters: Counters, _: list[ir.Value]) -> list[ir.Value]:
            for position, panel in panels.items():
                vector = self._load(self.inputs[position], counters, mask)
                build.op("vector.store", [vector, *self._in_panel(panel, counters)])
            return []

        self._nest(self.plan.reduced, counters, [], pack)
        rows = [*self.plan.inner, self.plan.across]
        self._nest(rows, counters, [], lambda at, _: self._tile(at, panels, mask))
        return []

    def _tile(
        self, corner: Counters, panels: dict[int, ir.Value], mask: ir.Value
    ) -> list[ir.Value]:
        # Rows past the end repeat the last one, and store the same values again.
        across = self.plan.across
        last = build.arith("subi", self.trips[across], 1)
        shifted = (build.arith("addi", corner[across], row) for row in range(self.rows))
        rows = [{across: build.arith("minsi", row, last)} for row in shifted]

        def step(counters: Counters, totals: list[ir.Value]) -> list[ir.Value]:
            shared = {}
            for position, panel in panels.items():
                type_ = cells.flat_vector(self.length, types.cell(panel.type))
                shared[position] = build.value(
                    "vector.load", self._in_panel(panel, counters), type_
                )
            updated = []
            for row, total in zip(rows, totals, strict=True):
                elements = [
                    shared[position] if position in shared else self._splat(x, {**counters, **row})
                    for position, x in enumerate(self.inputs)
                ]
                updated += generic.on_vectors(self.body, [*elements, total], (), self.length)
            return updated

        inits = [self._load(self.output, {**corner, **row}, mask) for row in rows]
        for row, total in zip(
            rows, self._nest(self.plan.reduced, corner, inits, step), strict=True
        ):
            build.op("vector.maskedstore", [*self.output.at({**corner, **row}), mask, total])
        return []

    def _splat(self, operand: Operand, counters: Counters) -> ir.Value:
        memory, offset = operand.at(counters)
        return cells.splat(buffers.load(memory, [offset]), self.length)
