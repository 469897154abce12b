"""Choosing the parts of buffers that the iterations of a grid work on in copies of their own.

A thread that walks along its own row is a row apart from its neighbours, so each of their accesses
takes a sector of its own. A warp can move all its rows at once without that waste, as `warp_copies`
does. A row is whatever slice of a buffer one iteration uses, of any rank.

    %row = subview %x[%i, 0]         %row = subview %x[%i, 0]
    work on %row               ==>   copy %row to %own {enzyme.copy_in}
                                     work on %own
                                     copy %own to %row {enzyme.copy_out}
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.aliasing import Aliasing, Memory, ModuleAliasing
from enzyme_mlir.analysis.calls import Symbols, post_order
from enzyme_mlir.analysis.dependences import Dependences
from enzyme_mlir.analysis.indices import is_inside, is_invariant
from enzyme_mlir.analysis.joins import BLOCKS_MARK, Range
from enzyme_mlir.backends.cuda.chip import GPU, WARP
from enzyme_mlir.codegen import simd
from enzyme_mlir.codegen.grids import movable_checks
from enzyme_mlir.codegen.grids.grid_loops import functions, grid_loops, sources
from enzyme_mlir.codegen.grids.linalg_grids import COPY_IN, COPY_OUT
from enzyme_mlir.ir import buffers, build, rewrite, types, walk
from enzyme_mlir.ir.addresses import element_bytes
from enzyme_mlir.ir.build import Extent

_WHILE_ITERATIONS = 32
"""A guess."""
_PASSES_IN_MEMORY = 3
"""A copy that is too large for registers is written and read again."""
_RAW_VIEWS = ("memref.extract_strided_metadata", "memref.reinterpret_cast", "memref.view")
_SLICES = ("memref.load", "memref.store", "memref.subview")


class _Axis(NamedTuple):
    """The range that is taken of one axis of a buffer."""

    offset: Extent
    size: Extent
    step: Extent = 1


@dataclass(eq=False)
class _Row:
    loop: ir.Operation
    view: ir.Value
    users: list[ir.Operation]
    box: dict[int, _Axis] = field(default_factory=dict)
    """The axes of `view` of which all users take the same range."""
    choices: list[tuple[_Axis, int]] = field(default_factory=list)
    """Each range that leads from the buffer to the row, with the stride of its axis."""
    is_guarded: bool = False
    """Whether a check that cannot come first may be what keeps it within the buffer."""
    is_loaded: bool = True
    is_stored: bool = False

    @property
    def shape(self) -> list[int]:
        whole = enumerate(types.shape(self.view.type))
        return build.split_extents([self.box[k].size if k in self.box else n for k, n in whole])[0]

    @property
    def own_type(self) -> ir.Type:
        return types.memref(self.shape, types.element(self.view.type))

    @property
    def is_overwritten(self) -> bool:
        """Whether an iteration's first use of its row replaces all of it."""
        first = self.users[0]
        is_whole = first.name == "enzyme.write" and len(first.operands) == 2
        return first.block == walk.body(self.loop) and (is_whole or first.name == "linalg.fill")

    def build_view(self) -> ir.Value:
        if not self.box:
            return self.view
        axes = [self.box.get(k) or _Axis(0, n) for k, n in enumerate(build.dims(self.view))]
        part = buffers.Slice([x.offset for x in axes], [x.size for x in axes], [1] * len(axes))
        return part.view(self.view, self.shape)

    def narrowed(self, subview: ir.Operation) -> buffers.Slice:
        part = buffers.Slice.of(subview)
        offsets = [0 if axis in self.box else x for axis, x in enumerate(part.offsets)]
        return buffers.Slice(offsets, part.sizes, part.strides)

    def fits(self) -> bool:
        """Whether a row-major copy can stand in for the row, in the types of its users."""
        if not self.box:
            return _can_cast(self.own_type, self.view.type)
        views = [(op, op.result.type) for op in self.users if op.name == "memref.subview"]
        return all(
            _can_cast(self.narrowed(op).view_type(self.own_type, types.shape(old)), old)
            for op, old in views
        )


def coalesce(module: ir.Operation, is_checked: bool) -> None:
    """Give iterations copies wherever the warps then move fewer bytes.

    If every access `is_checked`, none relies on a check in a loop or a branch that has ended.
    """
    aliasing = ModuleAliasing(Symbols(module))
    for function in filter(grid_loops, functions(module)):
        facts = aliasing.of(function)
        loops = [x for x in grid_loops(function) if BLOCKS_MARK not in x.attributes]
        grids = [_Grid(facts, loop, is_checked) for loop in loops]
        found = {grid: list(grid.rows()) for grid in grids}
        shared = _shared_rows(aliasing, function, [x for rows in found.values() for x in rows])
        for grid, rows in found.items():
            if own := [row for row in rows if row not in shared]:
                grid.copy(own)


def _shared_rows(aliasing: ModuleAliasing, function: ir.Operation, rows: list[_Row]) -> set[_Row]:
    """Return the rows whose copies out might undo the work of another iteration.

    Independent iterations may still use different parts of one row. So the question is about a
    write of the whole row, which stands in the loop meanwhile.
    """
    doubted = [row for row in rows if row.is_stored and not row.is_overwritten]
    lengths = {row.loop: len(walk.ops(walk.body(row.loop))) for row in doubted}
    writes = {}
    for row in doubted:
        with build.before(walk.terminator(walk.body(row.loop))):
            writes[row] = build.op("memref.copy", [row.build_view()] * 2)
    facts = Dependences(aliasing.of(function)) if writes else None
    shared = {row for row, write in writes.items() if facts and facts.repeats(write, row.loop)}
    for loop, length in lengths.items():
        for op in reversed(walk.ops(walk.body(loop))[length - 1 : -1]):
            op.erase()
    return shared


class _Grid:
    def __init__(self, facts: Aliasing, loop: ir.Operation, is_checked: bool) -> None:
        self._facts, self._loop, self._body = facts, loop, walk.body(loop)
        self._written = facts.effects(loop).writes
        self._spread = {self._body.arguments[0]: WARP}
        """The values that an iteration can compute first, with how many different a warp has."""
        self._checks: list[ir.Operation] = []
        """The checks that an iteration can make first."""
        self._guarded: set[ir.Operation] = set()
        """The ops of the body from the first other check on."""
        for op in walk.ops(self._body):
            is_check = movable_checks.is_check(op)
            if is_check and all(map(self._is_early, walk.inputs(op))):
                self._checks.append(op)
            elif is_check or self._guarded or (not is_checked and walk.named(op, "cf.assert")):
                self._guarded.add(op)
            if self._can_come_first(op):
                self._spread.update(dict.fromkeys(op.results, self._spread_of(op)))

    def _can_come_first(self, op: ir.Operation) -> bool:
        if len(op.regions) or not all(map(self._is_early, op.operands)):
            return False
        if op in self._guarded and (op.name == "memref.load" or behaviour.may_fault(op)):
            return False
        if op.name != "memref.load":
            return behaviour.is_pure(op)
        return len(op.operands) <= 2 and not self._is_written(self._facts.memory(op.operands[0]))

    def _is_early(self, value: Extent) -> bool:
        return isinstance(value, int) or value in self._spread or not is_inside(value, self._loop)

    def _count(self, value: Extent) -> int:
        return 1 if isinstance(value, int) else self._spread.get(value, 1)

    def _spread_of(self, op: ir.Operation) -> int:
        counts = [*map(self._count, op.operands)]
        if op.name in ("arith.divui", "arith.remui"):
            divisor = max(walk.constant_int(op.operands[1]) or WARP, 1)
            return -(-counts[0] // divisor) if op.name == "arith.divui" else min(counts[0], divisor)
        return 1 if op.name in behaviour.SHAPE_QUERIES else min(math.prod(counts), WARP)

    def _is_written(self, memory: Memory) -> bool:
        return any(map(memory.may_alias, self._written))

    def rows(self) -> Iterator[_Row]:
        handles = behaviour.handles(walk.captured(self._loop))
        memories = [*map(self._facts.memory, handles)]
        for buffer, memory in zip(handles, memories, strict=True):
            stored, row = types.element(buffer.type), None
            is_plain = simd.is_scalar(stored) or isinstance(stored, ir.ComplexType)
            if types.is_memref(buffer.type) and is_plain:
                row = self._row(buffer)
            if row is None or not row.fits() or not self._pays(row, memory):
                continue
            if self._is_written(memory):
                if memory.shared or memories.count(memory) > 1:
                    continue
                row.is_stored = True
                row.is_loaded = not (row.is_overwritten or self._is_new(buffer))
            if not (row.is_loaded and row.is_guarded):
                yield row

    def _users(self, view: ir.Value) -> list[ir.Operation]:
        users = [op for op in walk.users(view) if self._loop in walk.ancestors(op)]
        return sorted({op for op in users if op.name != "memref.dim"}, key=self._facts.position)

    def _row(self, buffer: ir.Value) -> _Row | None:
        """Find the least box with all that an iteration uses of `buffer`, if it surely exists."""
        row = _Row(self._loop, buffer, self._users(buffer))
        while [op.name for op in row.users] in (["memref.subview"], ["memref.cast"]):
            (op,) = row.users
            axes = _axes(op) if op.name == "memref.subview" else []
            if op.result not in self._spread or not all(map(self._is_regular, axes)):
                break
            row.choices += zip(axes, types.layout(row.view.type).strides, strict=False)
            row.is_guarded |= op in self._guarded
            row.view, row.users = op.result, self._users(op.result)
        if not row.users or any(op.name in _RAW_VIEWS for op in self._reached(row.view)):
            return None
        is_sliced = all(op.name in _SLICES and _buffer(op) == row.view for op in row.users)
        certain = {self._certain(op, row.view) for op in row.users} - {None}
        if is_sliced and certain:
            strides = types.layout(row.view.type).strides
            for position, (axis, *others) in enumerate(zip(*map(_axes, row.users), strict=True)):
                is_agreed = all(all(map(_same, axis, other)) for other in others)
                if is_agreed and self._is_regular(axis) and _same(axis.step, 1):
                    row.box[position] = axis
                    row.choices.append((axis, strides[position]))
                    row.is_guarded |= certain <= self._guarded
        return row

    def _is_regular(self, axis: _Axis) -> bool:
        """Whether a range is known at the start of an iteration, and only its offset differs."""
        values = (x for x in axis[1:] if not isinstance(x, int))
        return all(map(self._is_early, axis)) and all(is_invariant(x, self._loop) for x in values)

    def _reached(self, view: ir.Value) -> Iterator[ir.Operation]:
        """Yield the users of `view` and of the handles that are made from it."""

        def made(handle: ir.Value) -> list[ir.Value]:
            return [x for op in self._users(handle) for x in behaviour.handles(op.results)]

        return (op for handle in post_order([view], made) for op in self._users(handle))

    def _certain(self, op: ir.Operation, view: ir.Value) -> ir.Operation | None:
        """Return the op of the body that holds `op`, if that surely runs unless `view` is empty."""
        while op.block != self._body:
            op = op.block.owner.operation
            if op.name != "scf.for":
                return None
            iterations = Range.of(op)
            end = walk.definer(iterations.upper)
            is_whole = end is not None and end.name == "memref.dim" and end.operands[0] == view
            if not (iterations.static_count() or (is_whole and _same(iterations.lower, 0))):
                return None
        return op

    def _pays(self, row: _Row, memory: Memory) -> bool:
        varying = [(x, stride) for x, stride in row.choices if self._count(x.offset) > 1]
        sectors = min(math.prod(self._count(axis.offset) for axis, _ in varying), WARP)
        stored, size = types.element(row.view.type), _size(row.shape)
        is_adjacent = any(stride == 1 and _same(axis.size, 1) for axis, stride in varying)
        is_small = size <= simd.MAX_ELEMENTS
        if size <= 1 or is_adjacent or not (is_small or simd.is_scalar(stored)):
            return False
        passes = 1 if is_small else _PASSES_IN_MEMORY
        waste = sectors * GPU.cache_line_bytes / (WARP * element_bytes(stored))
        return waste > 1 and waste * self._touches(row, memory) >= passes * size

    def _touches(self, row: _Row, memory: Memory) -> float:
        """Estimate how many times an iteration loads or stores an element of its row."""
        total = 0.0
        for op in set(self._reached(row.view)):
            effects = self._facts.own_effects(op)
            if memory in effects.reads | effects.writes:
                is_one = op.name in ("memref.load", "memref.store", "memref.atomic_rmw")
                tensors = [x for x in (*op.operands, *op.results) if types.is_tensor(x.type)]
                moved = (tensors or behaviour.handles(op.operands))[0]
                around = (x for x in walk.ancestors(op) if self._loop in walk.ancestors(x))
                elements = 1 if is_one else max(_size(types.shape(moved.type)), 1)
                total += math.prod(map(_repeats, around)) * elements
        return total

    def _is_new(self, buffer: ir.Value) -> bool:
        source = walk.definer(buffer)
        if source is None or source.name != "memref.alloc" or source.block != self._loop.block:
            return False
        users = (op for op in walk.users(buffer) if op.name != "memref.dim")
        return all(self._facts.position(op) > self._facts.position(self._loop) for op in users)

    def copy(self, rows: Sequence[_Row]) -> None:
        """Begin each iteration with what its copies need and the copies in. End with those out."""
        wanted = [x for row in rows for axis in row.box.values() for x in axis]
        wanted += [row.view for row in rows]
        wanted += [x for op in self._checks for x in walk.inputs(op)]
        values = build.split_extents(wanted)[1]
        first = {*self._checks, *sources(values, lambda op: op.block == self._body)}
        ops = walk.ops(self._body)
        rest = next(op for op in ops if op not in first)
        for op in ops[ops.index(rest) :]:
            if op in first:
                op.move_before(rest)
        with build.before(rest):
            owns = [_copy(row, ops[-1]) for row in rows]
        for row, own in zip(rows, owns, strict=True):
            _redirect(row, own)


def _buffer(op: ir.Operation) -> ir.Value:
    return op.operands[op.name == "memref.store"]


def _axes(op: ir.Operation) -> list[_Axis]:
    """Return what an op of `_SLICES` takes of each axis."""
    if op.name == "memref.subview":
        part = buffers.Slice.of(op)
        return [*map(_Axis, part.offsets, part.sizes, part.strides)]
    return [_Axis(index, 1) for index in list(op.operands)[1 + (op.name == "memref.store") :]]


def _same(a: Extent, b: Extent) -> bool:
    first, second = (x if isinstance(x, int) else walk.constant_int(x) for x in (a, b))
    return first == second and (first is not None or a == b)


def _size(shape: Sequence[int]) -> float:
    return math.inf if types.DYNAMIC in shape else math.prod(shape)


def _repeats(op: ir.Operation) -> float:
    if op.name == "scf.for":
        count = Range.of(op).static_count()
        return math.inf if count is None else max(count, 1)
    return _WHILE_ITERATIONS if op.name == "scf.while" else 1


def _can_cast(new: ir.Type, old: ir.Type) -> bool:
    (strides, offset), wanted = types.layout(new), types.layout(old)
    pairs = zip([offset, *strides], [wanted.offset, *wanted.strides], strict=True)
    is_plain = ir.MemRefType(old).memory_space is None
    return is_plain and all(b in (a, types.DYNAMIC) for a, b in pairs)


def _copy(row: _Row, end: ir.Operation) -> ir.Value:
    """Build a buffer for the row that lasts until `end`, and the copies."""
    view = row.build_view()
    own = buffers.allocate(build.dims(view), types.element(view.type))
    if row.is_loaded:
        build.op("memref.copy", [view, own], attributes={COPY_IN: ir.UnitAttr.get()})
    with build.before(end):
        if row.is_stored:
            build.op("memref.copy", [own, view], attributes={COPY_OUT: ir.UnitAttr.get()})
        buffers.free(own)
    return own


def _redirect(row: _Row, own: ir.Value) -> None:
    for op in row.users:
        with build.before(op):
            if not row.box:
                rewrite.substitute(op, {row.view: buffers.cast(own, row.view.type)})
            elif op.name == "memref.subview":
                part = row.narrowed(op).view(own, types.shape(op.result.type))
                rewrite.replace(op, [buffers.cast(part, op.result.type)])
            else:
                position = int(op.name == "memref.store")
                op.operands[position] = own
                for axis in row.box:
                    op.operands[position + 1 + axis] = build.index(0)
