"""Copying the rows of a warp's iterations, with its threads side by side in memory.

The threads take consecutive elements of one row after another, and pass them through a tile in
shared memory to the thread whose row it is. So they all take part, even those without an iteration.

    memref.copy %row, %own {enzyme.copy_in}    ==>    tile[r, lane] = row r [lane], for each r
                                                      %own[c] = tile[lane, c], for each c
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from mlir import ir

from enzyme_mlir.backends.cuda import status, threads
from enzyme_mlir.backends.cuda.chip import WARP
from enzyme_mlir.backends.cuda.kernels import kernels
from enzyme_mlir.backends.cuda.threads import SharedMemory
from enzyme_mlir.codegen.grids.grid_loops import unravel
from enzyme_mlir.codegen.grids.linalg_grids import COPY_IN, COPY_OUT, is_iteration_copy
from enzyme_mlir.codegen.simd import Elements
from enzyme_mlir.ir import buffers, build, rewrite, types, walk
from enzyme_mlir.ir.addresses import element_bytes
from enzyme_mlir.ir.build import Extent
from enzyme_mlir.ir.loops import keep_rolled

_WHOLE_BYTES = 256
"""A row of up to this size passes through the tile at once."""
_PART_BYTES = 128
_REGISTER_ELEMENTS = 64
_UNROLL = "#llvm.loop_annotation<unroll = <count = 4 : i32>>"
"""Left alone, LLVM would unroll every copy in full, and triple the code."""
_NOWHERE = -(1 << 63)

_Place = tuple[ir.Value, list[ir.Value]]


def lower_warp_copies(module: ir.Operation) -> None:
    for kernel in kernels(module):
        if copies := [*filter(is_iteration_copy, walk.ops(walk.body(kernel.grid)))]:
            _share(copies, kernel.grid, kernel.block_size, SharedMemory(kernel.function))


def _share(
    copies: list[ir.Operation], grid: ir.Operation, block_size: int, shared: SharedMemory
) -> None:
    row_bytes = max(
        _pitch(x.type) * element_bytes(types.element(x.type)) for x in map(_own, copies)
    )
    with build.before(grid):
        thread = threads.query("thread_id")
        lane = build.arith("andi", thread, WARP - 1)
        first = build.arith("subi", thread, lane)
        memory = shared.allocate([block_size * row_bytes], types.integer(8))
        offsets = shared.allocate([block_size], types.index())
        start = build.arith("muli", first, row_bytes)
    is_done, lane = _keep_warps_whole(grid, lane, copies)
    tile = _Tile(memory, start, offsets, first, lane)
    for op in copies:
        with build.before(op):
            if COPY_IN in op.attributes:
                _Copy(tile, op.operands[0], op.operands[1], None).build()
            else:
                _Copy(tile, op.operands[1], op.operands[0], buffers.load(is_done, [])).build()
        op.erase()


def _own(copy: ir.Operation) -> ir.Value:
    return copy.operands[COPY_IN in copy.attributes]


def _width(type_: ir.Type) -> int:
    """Return how many elements of a row are in the tile at a time."""
    size = element_bytes(types.element(type_))
    count = math.inf if types.is_dynamic(type_) else math.prod(types.shape(type_))
    is_whole = count <= min(_WHOLE_BYTES // size, WARP)
    return int(count) if is_whole else min(_PART_BYTES // size, WARP)


def _pitch(type_: ir.Type) -> int:
    """An odd distance between rows puts the elements of a column in different banks."""
    return _width(type_) | 1


def _keep_warps_whole(
    grid: ir.Operation, lane: ir.Value, copies: list[ir.Operation]
) -> tuple[ir.Value, ir.Value]:
    """Have a thread without an iteration repeat the last one's beginning, and skip the rest of it.

    Return a flag that says, at the copies out, whether the thread has completed an iteration.
    Return its lane too, in a form that LLVM cannot hoist: all the copies' positions would stay in
    registers.
    """
    body = walk.body(grid)
    *ops, end = walk.ops(body)
    early = {op for op in copies if COPY_IN in op.attributes}
    early.update(op for copy in copies for op in map(walk.definer, copy.operands) if op is not None)
    start = max(position + 1 if op in early else 0 for position, op in enumerate(ops))
    with build.before(grid):
        grid.operands[0] = build.arith("subi", grid.operands[0], lane)
        last = build.arith("subi", grid.operands[1], 1)
        is_done = buffers.allocate([], types.integer(1), "memref.alloca")
    with build.at_start(body):
        wanted = build.arith("addi", body.arguments[0], lane)
        iteration = build.arith("minsi", wanted, last)
        buffers.write(build.truth(False), is_done)
        lane = build.arith("andi", wanted, WARP - 1)
    for op in ops:
        rewrite.substitute(op, {body.arguments[0]: iteration})
    status.stop_as_warp(ops[:start])

    def work() -> list[ir.Value]:
        rewrite.move_here(*(op for op in ops[start:] if op not in copies))
        buffers.write(build.truth(True), is_done)
        return []

    with build.before(end):
        status.confine_stops(build.if_else(build.cmpi("eq", iteration, wanted), work))
    for op in copies:
        if COPY_OUT in op.attributes:
            op.move_before(end)
    return is_done, lane


@dataclass(frozen=True)
class _Tile:
    """One warp's part of the shared memory."""

    memory: ir.Value
    start: ir.Value
    offsets: ir.Value
    """Where the row of each thread of the block begins."""
    first_thread: ir.Value
    lane: ir.Value

    def view(self, like: ir.Type) -> ir.Value:
        type_ = types.memref([WARP, _pitch(like)], types.element(like))
        return build.value("memref.view", [self.memory, self.start], type_)

    def slot(self, lane: ir.Value) -> list[ir.Value]:
        return [build.arith("addi", self.first_thread, lane)]


class _Copy:
    """A copy in, or with `is_wanted` a copy out."""

    def __init__(
        self, tile: _Tile, row: ir.Value, own: ir.Value, is_wanted: ir.Value | None
    ) -> None:
        self._tile, self._is_wanted, self._rows = tile, is_wanted, tile.view(own.type)
        self._row, self._own, self._width = Elements.of(row), Elements.of(own), _width(own.type)
        self._axes = _merged(build.dims(own), list(self._row.strides))

    def build(self) -> None:
        tile, offset = self._tile, build.index(self._row.offset)
        if self._is_wanted is not None:
            offset = build.select(self._is_wanted, offset, build.index(_NOWHERE))
        buffers.write(offset, tile.offsets, tile.slot(tile.lane))
        threads.warp_barrier()
        size, width = build.product([extent for extent, _ in self._axes]), self._width

        def part(start: ir.Value) -> None:
            self._part(start, build.arith("minsi", build.arith("subi", size, start), width))

        if isinstance(size, int) and size <= _REGISTER_ELEMENTS:
            for start in range(0, size, width):
                self._part(start, min(width, size - start))
        else:
            keep_rolled(build.each(0, size, width, part))

    def _part(self, start: Extent, count: Extent) -> None:
        """Move `count` elements of each row, from `start` on."""
        steps = [self._side_by_side, self._one_by_one]
        for step in steps if self._is_wanted is None else reversed(steps):
            step(start, count)
            threads.warp_barrier()

    def _one_by_one(self, start: Extent, count: Extent) -> None:
        """Move a thread's row of the tile. With constant positions, its buffer can be registers."""

        def move(column: Extent) -> None:
            position = build.index(build.add(build.add(self._own.offset, start), column))
            row = self._rows, [self._tile.lane, build.index(column)]
            self._move(row, (self._own.memory, [position]))

        if isinstance(count, int):
            for column in range(count):
                move(column)
        else:
            build.each(0, count, 1, move)

    def _move(self, outer: _Place, inner: _Place) -> None:
        """Move an element from further out to nearer the thread, or in a copy out the other way."""
        source, target = (outer, inner) if self._is_wanted is None else (inner, outer)
        buffers.write(buffers.load(*source), *target)

    def _side_by_side(self, start: Extent, count: Extent) -> None:
        tile, width = self._tile, count if isinstance(count, int) else self._width

        def move(round_: ir.Value) -> None:
            number = build.arith("addi", build.arith("muli", round_, WARP), tile.lane)
            row, column = unravel(number, [WARP, width])
            if not isinstance(stride := self._axes[-1][1], int):
                # In another layout than row-major, it is the rows that may be adjacent.
                is_dense = build.cmpi("eq", stride, 1)
                row = build.select(is_dense, row, tile.lane)
                column = build.select(is_dense, column, round_)
            offset = buffers.load(tile.offsets, tile.slot(row))
            is_moved = build.truth(True)
            if not isinstance(count, int):
                is_moved = build.cmpi("slt", column, count)
            if self._is_wanted is not None:
                is_wanted = build.cmpi("ne", offset, _NOWHERE)
                is_moved = build.arith("andi", is_moved, is_wanted)
            with threads.only_if(is_moved):
                element = self._row.memory, [self._place(offset, build.add(start, column))]
                self._move(element, (self._rows, [row, column]))

        build.each(0, width, 1, move).attributes["loop_annotation"] = ir.Attribute.parse(_UNROLL)

    def _place(self, offset: Extent, position: Extent) -> ir.Value:
        indices = unravel(build.index(position), [extent for extent, _ in self._axes])
        for index, (_, stride) in zip(indices, self._axes, strict=True):
            offset = build.add(offset, build.multiply(index, stride))
        return build.index(offset)


def _merged(extents: list[Extent], strides: list[Extent]) -> list[tuple[Extent, Extent]]:
    """Return the extent and stride of as few axes as visit the same elements in the same order."""
    axes: list[tuple[Extent, Extent]] = []
    for extent, stride in zip(extents, strides, strict=True):
        is_static = isinstance(extent, int) and isinstance(stride, int)
        outer = axes[-1][1] if axes else None
        if is_static and isinstance(outer, int) and outer == build.multiply(extent, stride):
            axes[-1] = build.multiply(axes[-1][0], extent), stride
        elif not (isinstance(extent, int) and extent == 1):
            axes.append((extent, stride))
    return axes or [(1, 1)]
