"""The loops of a contraction's kernel: over blocks that fit the cache, and tiles in registers.

                                      for each block of c, on threads:  for k0 by 256:
    generic (i, j, k)                   panel[j, k] = b[k0 + k, j]
      c[i, j] += a[i, k] * b[k, j]  =>  for i by 8:  for j by 24:
                                          tile = c[i : i + 8, j : j + 24]
                                          for k:  tile[r] += a[i + r, k0 + k] * panel[j : j + 24, k]
                                          c[i : i + 8, j : j + 24] = tile

The tiles that lie side by side in a block are a *strip*. Several loops that serve as rows, or that
reduce, run as one, which looks its offsets up in a table. So a convolution has the kernel of a
matrix product. Unless the vectors run along a reduction, each element of the output sees the
operations of the plain loops, in their order.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from mlir import ir

from enzyme_mlir.analysis.calls import Symbols
from enzyme_mlir.codegen import simd
from enzyme_mlir.codegen.contractions import tile_plan
from enzyme_mlir.codegen.contractions.contraction import Contraction, reorderable_steps
from enzyme_mlir.codegen.contractions.kernel_ops import (
    ceil_divide,
    each,
    each_point,
    first_lanes,
    fold,
    greatest,
    is_number,
    least,
    load,
    store,
)
from enzyme_mlir.codegen.contractions.tile_body import Varies
from enzyme_mlir.codegen.grids.grid_loops import unravel
from enzyme_mlir.codegen.loops.linalg_loops import Access, Ivs
from enzyme_mlir.codegen.parallel import tasks
from enzyme_mlir.codegen.target import Target
from enzyme_mlir.ir import buffers, build, remarks, types, vectors
from enzyme_mlir.ir.build import Extent, add, multiply

_WORK_PER_CYCLE = 4
_LEAST_VECTOR_BYTES = 1 << 10
"""What a vector of columns counts for at least, so that threads have blocks to share."""


def build_kernel(origin: ir.Operation, symbols: Symbols, target: Target, op: Contraction) -> None:
    """Build the kernel for `op`. Remarks go to `origin`."""
    plan = tile_plan.choose(op, target)
    if plan.columns:
        held = f"{plan.height} x {plan.width * plan.lanes} elements of the result"
    else:
        held = f"{plan.height} x {plan.lanes} {'sums' if plan.along is None else 'partial sums'}"
    remarks.remark(origin, f"tiled: {held} stay in registers")
    _Kernel(op, plan, target).build(origin, symbols)


class _Group:
    """Loops that run as one."""

    def __init__(self, op: Contraction, loops: list[int], operands: Sequence[Access]) -> None:
        self._loops, counts = loops, op.counts_of(loops)
        self.count = build.product(counts.values())
        self._moving = [x for x in operands if x.depends_on(loops)] if len(loops) > 1 else []
        self.tables = [buffers.allocate([self.count], types.index()) for _ in self._moving]

        def enter(ivs: Ivs) -> None:
            position: Extent = 0
            for loop, count in counts.items():
                position = add(multiply(position, count), ivs[loop])
            for operand, table in zip(self._moving, self.tables, strict=True):
                buffers.store(replace(operand, offset=0).index(ivs), table, [position])

        if self.tables:
            each_point(counts, enter)

    def offset(self, operand: Access, position: Extent) -> Extent:
        for moving, table in zip(self._moving, self.tables, strict=True):
            if moving is operand:
                return buffers.load(table, [position])
        return multiply(position, operand.strides[self._loops[0]]) if self._loops else 0


@dataclass(frozen=True)
class _Block:
    batch: Ivs
    left: Extent
    columns: Extent
    wide: Extent
    """The columns that tiles of the full width take."""
    end: Extent
    """Where the last tile ends."""
    first: Extent
    """The first step of the reduction."""
    steps: Extent
    scratch: dict[ir.Value, ir.Value]
    """For a value of the body, the buffer that holds copies of it."""


@dataclass(frozen=True)
class _Strip:
    """Where an operand lies, for one tile's rows of a block."""

    memory: ir.Value
    rows: Sequence[Extent]
    stride: Extent
    """Between the lanes of a vector."""
    column: Callable[[Extent], Extent]
    """Builds the offset of the vector that starts at one of the block's columns."""
    step: Callable[[Extent], Extent]
    """Builds the offset of one of the block's steps."""


class _Kernel:
    def __init__(self, op: Contraction, plan: tile_plan.Plan, target: Target) -> None:
        self.op, self.plan, self.body = op, plan, plan.body_of(op).regrouped()
        self.operands = {**op.inputs, self.body.total: op.output}
        self.rows = _Group(op, plan.rows, list(self.operands.values()))
        self.steps = _Group(op, plan.steps, list(op.inputs.values()))
        self.columns = build.product(op.counts[loop] for loop in plan.columns)
        self.panels = self.body.shared(Varies.BY_COLUMN) if plan.is_packed else []
        self.is_ragged = not (isinstance(self.columns, int) and self.columns % plan.lanes == 0)
        self.is_ragged &= bool(plan.columns)
        self.transposed, most = plan.transposed(op, self.body), plan.depth(op, self.body)
        self.depth, self.pitch = self.steps.count, most
        if plan.columns:
            self.depth = _even_share(self.steps.count, most)
            self.pitch = self.depth if isinstance(self.depth, int) else most
        # The panels take half of the cache.
        step_bytes = sum(simd.width(x.type) for x in self.panels) * plan.lanes // 8
        room = target.second_level_bytes // 2 // max(self.pitch * step_bytes, _LEAST_VECTOR_BYTES)
        span = plan.width * plan.lanes
        self.most_columns = max(room // plan.width, 1) * span
        strips = _even_share(ceil_divide(self.columns, span), self.most_columns // span)
        self.block_columns = multiply(strips, span)
        if isinstance(self.block_columns, int):
            self.most_columns = self.block_columns

    def build(self, origin: ir.Operation, symbols: Symbols) -> None:
        op, plan = self.op, self.plan
        across = ceil_divide(self.columns, self.block_columns)
        down = ceil_divide(self.rows.count, plan.height)
        counts = [*(op.counts[loop] for loop in plan.batch), across]
        sizes = [plan.height, least(self.block_columns, self.columns)]
        points = build.product([*sizes, *(op.counts[loop] for loop in op.reductions)])
        work = ceil_divide(multiply(points, round(64 * _WORK_PER_CYCLE * plan.cycles)), 64)

        def chunk(start: Extent, stop: Extent) -> None:
            """Strips are numbered down the blocks. Those of one block share its panels."""
            scratch, period = self._allocate(), greatest(down, 1)

            def block(number: ir.Value) -> None:
                above = multiply(number, period)
                top = greatest(build.arith("subi", start, above), 0)
                bottom = least(build.arith("subi", stop, above), period)
                self._block(unravel(number, counts), top, bottom, scratch)

            each(build.arith("divui", start, period), ceil_divide(stop, period), 1, block)
            for buffer in scratch.values():
                buffers.free(buffer)

        strips = build.product([*counts, down])
        remarks.on_loop(origin, tasks.share(origin, symbols, strips, work, chunk))
        for table in (*self.rows.tables, *self.steps.tables):
            buffers.free(table)

    def _allocate(self) -> dict[ir.Value, ir.Value]:
        # A spare step keeps the vectors of a panel in different sets of the cache.
        covered = self.most_columns + self.plan.edge * self.plan.lanes
        sizes = dict.fromkeys(self.panels, covered * (self.pitch + 1))
        sizes |= dict.fromkeys(self.transposed, self.pitch * self._sliver_length)
        if self.plan.columns and not is_number(self.plan.stride(self.op.output), 1):
            sizes[self.body.total] = self.plan.height * self.most_columns
        return {value: buffers.allocate([size], value.type) for value, size in sizes.items()}

    @property
    def _sliver_length(self) -> int:
        return 1 << (self.plan.height - 1).bit_length()

    def _block(
        self,
        place: Sequence[ir.Value],
        top: Extent,
        bottom: Extent,
        scratch: dict[ir.Value, ir.Value],
    ) -> None:
        *batch, across = place
        ivs = dict(zip(self.plan.batch, batch, strict=True))
        left = multiply(across, self.block_columns)
        columns = _part(self.columns, left, self.block_columns)
        wide, end = self._cut(columns)

        def layer(first: ir.Value) -> None:
            steps = _part(self.steps.count, first, self.depth)
            block = _Block(ivs, left, columns, wide, end, first, steps, scratch)
            if self.panels:
                self._pack(block)
            each(top, bottom, 1, partial(self._strip, block))

        each(0, self.steps.count, greatest(self.depth, 1), layer)

    def _cut(self, columns: Extent) -> tuple[Extent, Extent]:
        """Return where the tiles of the full width end, and where those of the edge do."""
        width, edge, lanes = self.plan.width, max(self.plan.edge, 1), self.plan.lanes
        count = build.index(ceil_divide(columns, lanes))
        rest = build.arith("remui", count, width)
        if (width, edge) == (3, 2):  # Four vectors are better taken in pairs.
            is_alone = build.all_of([build.cmpi("eq", rest, 1), build.cmpi("ugt", count, width)])
            rest = build.select(is_alone, build.index(width + 1), rest)
        wide = multiply(build.arith("subi", count, rest), lanes)
        return wide, add(wide, multiply(ceil_divide(rest, edge), edge * lanes))

    def _locate(self, block: _Block, operand: Access, row: Extent = 0) -> _Strip:
        stride, columns = self.plan.stride(operand), self.plan.columns

        def column(number: Extent) -> Extent:
            if len(columns) < 2:
                return multiply(number, stride)
            return multiply(ceil_divide(number, self.plan.lanes), operand.strides[columns[0]])

        def step(number: Extent) -> Extent:
            return self.steps.offset(operand, add(block.first, number))

        corner = add(operand.index(block.batch), column(block.left))
        start = add(corner, self.rows.offset(operand, row))
        return _Strip(operand.memory, [start], stride, column, step)

    def _locate_rows(self, block: _Block, top: Extent) -> dict[ir.Value, _Strip]:
        """Rows past the end repeat the last one.

        The offsets pass through memory, or LLVM might compute them again at every step.
        """
        height, last = self.plan.height, add(self.rows.count, -1)
        moving = {x: y for x, y in self.operands.items() if y.depends_on(self.plan.rows)}
        table = buffers.allocate([len(moving), height], types.index(), "memref.alloca")

        def enter(row: ir.Value) -> None:
            for k, operand in enumerate(moving.values()):
                (start,) = self._locate(block, operand, least(add(top, row), last)).rows
                buffers.store(build.index(start), table, [k, row])

        each(0, height, 1, enter)
        strips = {x: self._locate(block, y) for x, y in self.operands.items()}
        for k, x in enumerate(moving):
            starts = [buffers.load(table, [k, row]) for row in range(height)]
            strips[x] = replace(strips[x], rows=starts)
        return strips

    def _in_panel(self, column: Extent, step: Extent) -> Extent:
        return add(multiply(column, self.pitch + 1), multiply(step, self.plan.lanes))

    def _pack(self, block: _Block) -> None:
        """Fill the panels, reading the inputs along their rows."""
        lanes, inputs = self.plan.lanes, self.op.inputs.items()
        shared = {x: y for x, y in inputs if Varies.BY_ROW not in self.body.varies(x)}
        strips = {x: self._locate(block, y) for x, y in shared.items()}

        def vector(column: ir.Value, step: ir.Value) -> None:
            source = self._reader(strips, column, step, [self._mask(block, column)])
            evaluate = self.body.evaluator(source, lanes)
            for value in self.panels:
                store(evaluate(value, 0, 0), block.scratch[value], self._in_panel(column, step))

        if all(is_number(x.stride, 0) or is_number(x.stride, 1) for x in strips.values()):
            each(0, block.steps, 1, lambda k: each(0, block.end, lanes, lambda j: vector(j, k)))
        else:
            each(0, block.end, lanes, lambda j: each(0, block.steps, 1, partial(vector, j)))

    def _mask(self, block: _Block, column: Extent) -> ir.Value | None:
        left = build.arith("subi", block.columns, column)
        return first_lanes(left, self.plan.lanes) if self.is_ragged else None

    def _reader(
        self,
        strips: dict[ir.Value, _Strip],
        column: Extent,
        step: Extent,
        masks: Sequence[ir.Value | None],
    ) -> Callable[[ir.Value, int, int], ir.Value | None]:
        """Return what loads the inputs for one step of a tile. Each vector has its mask."""
        lanes, offsets = self.plan.lanes, {x: y.step(step) for x, y in strips.items()}

        def read(value: ir.Value, row: int, vector: int) -> ir.Value | None:
            if (strip := strips.get(value)) is None:
                return None
            start = add(strip.rows[row], strip.column(column))
            index = add(add(start, offsets[value]), strip.column(vector * lanes))
            return load(strip.memory, index, strip.stride, lanes, masks[vector])

        return read

    def _strip(self, block: _Block, number: ir.Value) -> None:
        """Build the tiles that lie side by side."""
        plan = self.plan
        strips = self._locate_rows(block, multiply(number, plan.height))
        output = home = strips.pop(self.body.total)
        if not plan.columns and plan.along is not None:
            return self._partial_sums(block, strips, output, self.op.counts[plan.along])
        for element in self.transposed:
            strips[element] = self._sliver(block, strips[element], block.scratch[element])
        if (stage := block.scratch.get(self.body.total)) is not None:
            starts = [row * self.most_columns for row in range(plan.height)]
            output = replace(
                home, memory=stage, rows=starts, stride=1, column=lambda number: number
            )
            _copy(home, output, block.columns)
        tile = partial(self._tile, block, strips, output)
        each(0, block.wide, plan.width * plan.lanes, partial(tile, plan.width))
        if plan.edge:
            each(block.wide, block.end, plan.edge * plan.lanes, partial(tile, plan.edge))
        if stage is not None:
            _copy(output, home, block.columns)

    def _sliver(self, block: _Block, strip: _Strip, buffer: ir.Value) -> _Strip:
        """Copy an input whose rows are adjacent, so that its steps are adjacent too."""
        first, length = strip.rows[0], self._sliver_length
        mask = first_lanes(add(build.arith("subi", strip.rows[-1], first), 1), length)

        def copy(step: ir.Value) -> None:
            vector = load(strip.memory, add(first, strip.step(step)), 1, length, mask)
            store(vector, buffer, multiply(step, length))

        each(0, block.steps, 1, copy)
        starts = [build.arith("subi", row, first) for row in strip.rows]
        return replace(strip, memory=buffer, rows=starts, step=partial(multiply, length))

    def _tile(
        self,
        block: _Block,
        strips: dict[ir.Value, _Strip],
        output: _Strip,
        width: int,
        column: ir.Value,
    ) -> None:
        lanes = self.plan.lanes
        may_overhang = width < self.plan.width and not isinstance(self.columns, int)
        whole = 0 if may_overhang else width - 1
        last = (self._mask(block, add(column, k * lanes)) for k in range(whole, width))
        masks = [*[None] * whole, *last]
        homes = [
            (add(add(start, output.column(column)), output.column(vector * lanes)), mask)
            for start in output.rows
            for vector, mask in enumerate(masks)
        ]

        def step(k: ir.Value, totals: list[ir.Value]) -> list[ir.Value]:
            read = self._reader(strips, column, k, masks)

            def source(value: ir.Value, row: int, vector: int) -> ir.Value | None:
                if value not in self.panels:
                    return read(value, row, vector)
                index = add(self._in_panel(column, k), self._in_panel(vector * lanes, 0))
                return load(block.scratch[value], index, 1, lanes)

            return self._update(source, totals, width)

        inits = [load(output.memory, index, 1, lanes, mask) for index, mask in homes]
        for total, (index, mask) in zip(fold(0, block.steps, 1, inits, step), homes, strict=True):
            store(total, output.memory, index, mask)

    def _update(
        self,
        read: Callable[[ir.Value, int, int], ir.Value | None],
        totals: list[ir.Value],
        width: int,
    ) -> list[ir.Value]:
        """Run the body once on each vector of a tile."""

        def source(value: ir.Value, row: int, vector: int) -> ir.Value | None:
            is_total = value == self.body.total
            return totals[row * width + vector] if is_total else read(value, row, vector)

        evaluate = self.body.evaluator(source, self.plan.lanes)
        return [evaluate(self.body.result, *divmod(k, width)) for k in range(len(totals))]

    def _partial_sums(
        self, block: _Block, strips: dict[ir.Value, _Strip], output: _Strip, count: Extent
    ) -> None:
        """Build a tile whose vectors run along a reduction of `count` terms."""
        kind, lanes = reorderable_steps(self.op.body)[0].kind, self.plan.lanes
        whole = build.arith("andi", count, -lanes)
        mask = first_lanes(build.arith("subi", count, whole), lanes)

        def step(k: ir.Value, parts: list[ir.Value]) -> list[ir.Value]:
            def update(at: ir.Value, old: list[ir.Value], mask: ir.Value | None) -> list[ir.Value]:
                return self._update(self._reader(strips, at, k, [mask]), old, 1)

            parts = fold(0, whole, lanes, parts, partial(update, mask=None))
            if isinstance(count, int) and count % lanes == 0:
                return parts
            return list(map(partial(build.select, mask), update(whole, parts, mask), parts))

        inits = [buffers.load(output.memory, [start]) for start in output.rows]
        starts = [simd.splat(kind.partial_start(x), lanes) for x in inits]
        flags = {"fastmath": ir.Attribute.parse("#arith.fastmath<reassoc>")} if kind.rounds else {}
        parts = fold(0, block.steps, 1, starts, step)
        for part, init, start in zip(parts, inits, output.rows, strict=True):
            total = vectors.reduce(kind.vector_kind, part, init, flags)
            buffers.store(total, output.memory, [start])


def _even_share(count: Extent, most: Extent) -> Extent:
    """Return the size, at least 1, of the fewest equal parts of `count` with at `most` each."""
    count = greatest(count, 1)
    return ceil_divide(count, ceil_divide(count, most))


def _part(count: Extent, first: Extent, size: Extent) -> Extent:
    """Return the length of a part of `count`. LLVM would copy the loops for an empty one."""
    if isinstance(count, int) and isinstance(size, int) and count % size == 0:
        return size
    return greatest(least(size, build.arith("subi", count, first)), 1)


def _copy(source: _Strip, target: _Strip, columns: Extent) -> None:
    def column(iv: ir.Value) -> None:
        for old, new in zip(source.rows, target.rows, strict=True):
            element = buffers.load(source.memory, [add(old, source.column(iv))])
            buffers.store(element, target.memory, [add(new, target.column(iv))])

    each(0, columns, 1, column)
