"""Reductions over buffers that reuse their inputs, such as matrix products, in register tiles.

                                         for j by 32:  panel[k] = b[k, j : j + 32] for each k
    generic (i, j, k)                      for i by 4:  tile = c[i : i + 4, j : j + 32]
      c[i, j] += a[i, k] * b[k, j]   =>      for k:  tile[r] += a[i + r, k] * panel[k] for each r
                                             c[i : i + 4, j : j + 32] = tile

The output is cut into tiles of a few rows by one long vector, and a tile stays in registers while
the reduction loops run. An input that all rows share is first copied to a contiguous panel. Each
output element sees the same operations in the same order as in the plain loops.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from mlir import ir

from enzyme_mlir.codegen import simd
from enzyme_mlir.codegen.loops.linalg_loops import Access, Ivs, is_vectorizable
from enzyme_mlir.codegen.target import Target
from enzyme_mlir.ir import buffers, build, linalg, remarks, types
from enzyme_mlir.ir.build import Extent
from enzyme_mlir.ir.linalg import Generic

_MAX_ROWS = 8
"""Each row of a tile takes a register for its address."""
_MIN_POINTS = 4096
_MAX_BODY_OPS = 8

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


def tile(op: Generic, target: Target) -> bool:
    """Replace `op` by tiles if it `fits`, and return whether it does."""
    if (plan := _plan(op)) is None:
        return False
    with build.before(op.op):
        (tiling := _Tiling(op, plan, target)).build()
    shape = f"{tiling.rows} x {tiling.length}"
    remarks.remark(op.op, f"tiled: {shape} elements of the result stay in registers")
    op.op.erase()
    return True


def fits(op: ir.Operation) -> bool:
    """Whether a generic on buffers has the reuse to gain from tiles."""
    return _plan(Generic(op)) is not None


def _plan(op: Generic) -> _Plan | None:
    if (
        len(op.outputs) != 1
        or not op.reduction_loops
        or not op.has_plain_outputs
        or len(op.body.operations) > _MAX_BODY_OPS + 1
        or linalg.ivs_read(op.body)
        or not is_vectorizable(op)
    ):
        return None
    counts, (output,) = op.static_trip_counts, op.outputs
    strides = types.layout(output.value.type).strides
    long = [loop for loop in op.parallel_loops if counts[loop] != 1]
    along = next((loop for loop in long if strides[output.axes[loop]] == 1), None)
    if along is None or (types.DYNAMIC not in counts and math.prod(counts) < _MIN_POINTS):
        return None
    vectors = [x for x in op.inputs if x.depends_on(along)]
    sharing = [x for x in long if x != along and not any(y.depends_on(x) for y in vectors)]
    outer = [x for x in op.parallel_loops if x != along and x not in sharing]
    return _Plan(along, sharing[-1], outer, sharing[:-1], op.reduction_loops) if sharing else None


class _Tiling:
    def __init__(self, op: Generic, plan: _Plan, target: Target) -> None:
        self.body, self.plan, self.trip_counts = op.body, plan, op.trip_counts(build.dim)
        *self.inputs, self.output = map(Access.of, op.operands)
        # A tile takes half of the registers, in four rows unless the output is too narrow.
        bits = max(simd.width(x.value.type) for x in op.operands)
        room = target.registers // 2 * target.lanes(bits // 8)
        along, across = self.trip_counts[plan.along], self.trip_counts[plan.across]
        self.length = max(room // 4, 1)
        if isinstance(along, int):
            self.length = min(self.length, 1 << (along - 1).bit_length())
        rows = min(_MAX_ROWS, room // self.length)
        self.rows = max(min(rows, across) if isinstance(across, int) else rows, 1)

    def build(self) -> None:
        extents = [self.trip_counts[loop] for loop in self.plan.reduced]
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

        return list(build.for_loop(0, self.trip_counts[loop], inits, body, stride).results)

    def _in_panel(self, ivs: Ivs) -> list[Extent]:
        return [*(ivs[loop] for loop in self.plan.reduced), 0]

    def _load(self, operand: Access, ivs: Ivs, mask: ir.Value) -> ir.Value:
        type_ = simd.flat_vector(self.length, types.element(operand.memory.type))
        unused, place = build.constant(0, type_), [operand.memory, operand.index(ivs)]
        if operand.has_stride(self.plan.along, 1):
            return build.value("vector.maskedload", [*place, mask, unused], type_)
        stride = simd.splat(build.index(operand.strides[self.plan.along]), self.length)
        offsets = build.arith("muli", simd.index_vector(np.arange(self.length)), stride)
        return build.value("vector.gather", [*place, offsets, mask, unused], type_)

    def _strip(self, ivs: Ivs, panels: dict[int, ir.Value]) -> list[ir.Value]:
        """Fill the panels for one vector's width of the output, and compute its tiles."""
        left = build.arith("subi", self.trip_counts[self.plan.along], ivs[self.plan.along])
        mask = build.value(
            "vector.create_mask", [left], simd.flat_vector(self.length, types.integer(1))
        )

        def pack(ivs: Ivs, _: list[ir.Value]) -> list[ir.Value]:
            for position, panel in panels.items():
                simd.store(self._load(self.inputs[position], ivs, mask), panel, self._in_panel(ivs))
            return []

        self._nest(self.plan.reduced, ivs, [], pack)
        rows = [*self.plan.inner, self.plan.across]
        self._nest(rows, ivs, [], lambda at, _: self._tile(at, panels, mask))
        return []

    def _tile(self, corner: Ivs, panels: dict[int, ir.Value], mask: ir.Value) -> list[ir.Value]:
        # Rows past the end repeat the last one, and store the same values again.
        across = self.plan.across
        last = build.arith("subi", self.trip_counts[across], 1)
        shifted = (build.arith("addi", corner[across], row) for row in range(self.rows))
        rows = [{across: build.arith("minsi", row, last)} for row in shifted]

        def step(ivs: Ivs, totals: list[ir.Value]) -> list[ir.Value]:
            shared = {k: simd.load(x, self._in_panel(ivs), self.length) for k, x in panels.items()}
            updated = []
            for row, total in zip(rows, totals, strict=True):
                elements = [
                    shared[k] if k in shared else simd.splat(x.load({**ivs, **row}), self.length)
                    for k, x in enumerate(self.inputs)
                ]
                updated += simd.on_vectors(self.body, [*elements, total], (), self.length)
            return updated

        inits = [self._load(self.output, {**corner, **row}, mask) for row in rows]
        totals = self._nest(self.plan.reduced, corner, inits, step)
        for row, total in zip(rows, totals, strict=True):
            index = self.output.index({**corner, **row})
            build.op("vector.maskedstore", [self.output.memory, index, mask, total])
        return []
