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
from enzyme_mlir.codegen import generics, simd
from enzyme_mlir.codegen.simd import Elements
from enzyme_mlir.ir import buffers, build, types, walk
from enzyme_mlir.ir.build import Extent

_VECTOR_BITS = 2048
_TILE_BITS = 4 * _VECTOR_BITS
_MAX_ROWS = 8
_MIN_POINTS = 4096
_MAX_BODY_OPS = 8

Ivs = Mapping[int, ir.Value]
_Step = Callable[[Ivs, list[ir.Value]], Sequence[ir.Value]]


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
        np.broadcast_to(generics.evaluate(x, list(points)), len(points) + 1) for x in map_.results
    ]
    return [[*(row[:-1] - row[-1]).tolist(), int(row[-1])] for row in values]


def static_stride(buffer: ir.Value, map_: ir.AffineMap, loop: int) -> int:
    """Return how many elements a step of `loop` moves in `buffer`, which may be `DYNAMIC`."""
    factors = (row[loop] for row in _coefficients(map_))
    terms = list(map(types.times, factors, types.layout(buffer.type).strides))
    return types.DYNAMIC if types.DYNAMIC in terms else sum(terms)


def _plan(op: ir.Operation) -> _Plan | None:
    indexing, is_parallel = generics.maps(op), generics.is_parallel(op)
    (inputs, outputs), body = walk.segments(op), walk.ops(walk.body(op))[:-1]
    parallel = [loop for loop, flag in enumerate(is_parallel) if flag]
    reduced = [loop for loop, flag in enumerate(is_parallel) if not flag]
    order = [generics.loop_of(expression) for expression in indexing[-1].results]
    if (
        len(outputs) != 1
        or not reduced
        or len(order) != len(parallel)
        or set(order) != set(parallel)
        or not all(types.is_memref(x.type) and simd.is_packed(x.type) for x in op.operands)
        or any("div" in str(map_) or "mod" in str(map_) for map_ in indexing)
        or len(body) > _MAX_BODY_OPS
        or not generics.is_scalar_arithmetic(walk.body(op))
        or not all(map(behaviour.is_speculatable, body))
    ):
        return None
    iterations = generics.iterations(op, lambda operand, axis: types.shape(operand.type)[axis])
    if types.DYNAMIC not in iterations and math.prod(iterations) < _MIN_POINTS:
        return None
    strides = dict(zip(order, types.layout(outputs[0].type).strides, strict=True))
    long = [loop for loop in parallel if iterations[loop] != 1]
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
    """Where an operand's element lies for given induction variables."""

    memory: ir.Value
    offset: Extent
    strides: list[Extent]
    """For each loop."""

    @staticmethod
    def of(buffer: ir.Value, map_: ir.AffineMap) -> Operand:
        whole = Elements.of(buffer)
        sums: list[Extent] = [*[0] * map_.n_dims, whole.offset]
        for factors, stride in zip(_coefficients(map_), whole.strides, strict=True):
            sums = [
                simd.add(x, simd.multiply(k, stride)) for x, k in zip(sums, factors, strict=True)
            ]
        return Operand(whole.memory, sums[-1], sums[:-1])

    def has_stride(self, loop: int, wanted: int) -> bool:
        return isinstance(stride := self.strides[loop], int) and stride == wanted

    def at(self, ivs: Ivs) -> list[ir.Value]:
        offset = self.offset
        for loop, iv in ivs.items():
            offset = simd.add(offset, simd.multiply(iv, self.strides[loop]))
        return [self.memory, build.index(offset)]


class _Tiling:
    def __init__(self, op: ir.Operation, plan: _Plan) -> None:
        self.body, self.plan = walk.body(op), plan
        self.iterations = generics.iterations(op, build.dim)
        *self.inputs, self.output = map(Operand.of, op.operands, generics.maps(op))
        bits = max(simd.width(operand.type) for operand in op.operands)
        along, across = self.iterations[plan.along], self.iterations[plan.across]
        self.length = _VECTOR_BITS // bits
        if isinstance(along, int):
            self.length = min(self.length, 1 << (along - 1).bit_length())
        self.rows = min(_MAX_ROWS, _TILE_BITS // (self.length * bits))
        if isinstance(across, int):
            self.rows = min(self.rows, max(across, 1))

    def build(self) -> None:
        extents = [self.iterations[loop] for loop in self.plan.reduced]
        panels = {
            position: buffers.allocate([*extents, self.length], types.element(operand.memory.type))
            for position, operand in enumerate(self.inputs)
            if not operand.has_stride(self.plan.along, 0)
        }
        loops = [*self.plan.outer, self.plan.along]
        self._nest(loops, {}, [], lambda ivs, _: self._strip(ivs, panels))
        for panel in panels.values():
            buffers.free(panel)

    def _nest(
        self, loops: Sequence[int], ivs: Ivs, inits: list[ir.Value], step: _Step
    ) -> Sequence[ir.Value]:
        if not loops:
            return step(ivs, inits)
        loop, *inner = loops
        stride = {self.plan.along: self.length, self.plan.across: self.rows}.get(loop, 1)

        def body(iv: ir.Value, carries: list[ir.Value]) -> Sequence[ir.Value]:
            return self._nest(inner, {**ivs, loop: iv}, carries, step)

        return list(build.for_loop(0, self.iterations[loop], inits, body, stride).results)

    def _in_panel(self, panel: ir.Value, ivs: Ivs) -> list[ir.Value]:
        return [panel, *(ivs[loop] for loop in self.plan.reduced), build.index(0)]

    def _load(self, operand: Operand, ivs: Ivs, mask: ir.Value) -> ir.Value:
        unused = build.constant(
            0, simd.flat_vector(self.length, types.element(operand.memory.type))
        )
        if operand.has_stride(self.plan.along, 1):
            return build.value("vector.maskedload", [*operand.at(ivs), mask, unused], unused.type)
        stride = simd.splat(build.index(operand.strides[self.plan.along]), self.length)
        offsets = build.arith("muli", simd.index_vector(np.arange(self.length)), stride)
        return build.value("vector.gather", [*operand.at(ivs), offsets, mask, unused], unused.type)

    def _strip(self, ivs: Ivs, panels: dict[int, ir.Value]) -> list[ir.Value]:
        """Fill the panels for one vector's width of the output, and compute its tiles."""
        left = build.arith("subi", self.iterations[self.plan.along], ivs[self.plan.along])
        mask = build.value(
            "vector.create_mask", [left], simd.flat_vector(self.length, types.integer(1))
        )

        def pack(ivs: Ivs, _: list[ir.Value]) -> list[ir.Value]:
            for position, panel in panels.items():
                vector = self._load(self.inputs[position], ivs, mask)
                build.op("vector.store", [vector, *self._in_panel(panel, ivs)])
            return []

        self._nest(self.plan.reduced, ivs, [], pack)
        rows = [*self.plan.inner, self.plan.across]
        self._nest(rows, ivs, [], lambda at, _: self._tile(at, panels, mask))
        return []

    def _tile(self, corner: Ivs, panels: dict[int, ir.Value], mask: ir.Value) -> list[ir.Value]:
        # Rows past the end repeat the last one, and store the same values again.
        across = self.plan.across
        last = build.arith("subi", self.iterations[across], 1)
        shifted = (build.arith("addi", corner[across], row) for row in range(self.rows))
        rows = [{across: build.arith("minsi", row, last)} for row in shifted]

        def step(ivs: Ivs, totals: list[ir.Value]) -> list[ir.Value]:
            shared = {}
            for position, panel in panels.items():
                type_ = simd.flat_vector(self.length, types.element(panel.type))
                shared[position] = build.value("vector.load", self._in_panel(panel, ivs), type_)
            updated = []
            for row, total in zip(rows, totals, strict=True):
                elements = [
                    shared[position] if position in shared else self._splat(x, {**ivs, **row})
                    for position, x in enumerate(self.inputs)
                ]
                updated += generics.on_vectors(self.body, [*elements, total], (), self.length)
            return updated

        inits = [self._load(self.output, {**corner, **row}, mask) for row in rows]
        for row, total in zip(
            rows, self._nest(self.plan.reduced, corner, inits, step), strict=True
        ):
            build.op("vector.maskedstore", [*self.output.at({**corner, **row}), mask, total])
        return []

    def _splat(self, operand: Operand, ivs: Ivs) -> ir.Value:
        memory, offset = operand.at(ivs)
        return simd.splat(buffers.load(memory, [offset]), self.length)
