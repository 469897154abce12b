"""The buffers of a thread that do not fit its registers, such as long tapes.

They lie in one device buffer, of which each thread has an equal share. The shares of a warp are
interleaved word by word, so that its threads reach the same cell of their buffers in one
transaction. A block of a share has two words, its size and the next free block, and then its cells.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from mlir import ir

from enzyme_mlir.analysis.aliasing import Aliasing, Memory
from enzyme_mlir.backends.cpu import cells
from enzyme_mlir.backends.cpu.cells import Cells
from enzyme_mlir.backends.cuda import threads
from enzyme_mlir.backends.cuda.grids import product
from enzyme_mlir.backends.cuda.host import cell_bytes
from enzyme_mlir.backends.cuda.threads import WARP
from enzyme_mlir.errors import error_at
from enzyme_mlir.ir import buffers, build, rewrite, types, walk
from enzyme_mlir.ir.build import Extent

_WORD = 8
_HEADER = 2
_NONE = -1
_ACCESSES = {"memref.load": 0, "memref.store": 1, "vector.load": 0, "vector.store": 1}
"""The position of the buffer among the operands."""


class Share(NamedTuple):
    """What a kernel is told of its scratch."""

    pointer: ir.Value
    size: ir.Value
    """For each thread, in bytes."""


def allocations(function: ir.Operation) -> list[ir.Operation]:
    """Return the ops that need scratch, once the small buffers are on the stack."""
    found = walk.named(function, "memref.alloc", "memref.alloca")
    return [op for op in found if op.name == "memref.alloc" or len(op.operands)]


def block_bytes(op: ir.Operation, sizes: list[ir.Value]) -> ir.Value:
    """Build the bytes of scratch that an allocation takes, given its dynamic extents."""
    type_ = op.result.type
    extents = [*build.join_extents(types.shape(type_), sizes), cell_bytes(types.cell(type_))]
    size = build.arith("maxsi", product(extents), 0)
    return build.arith("andi", build.arith("addi", size, _HEADER * _WORD + 15), -16)


def lower_allocations(
    facts: Aliasing,
    grid: ir.Operation,
    share: Share,
    in_warps: bool,
    give_up: Callable[[ir.Value], None],
) -> None:
    """Allocate from `share`. `give_up` stops a thread that wants so many bytes and lacks them."""
    made = allocations(facts.function)
    releases = walk.named(facts.function, "memref.dealloc")
    for op in releases:
        if not facts.memory(op.operands[0]).allocations:
            raise error_at(op, "a GPU's thread can free only the buffers that it allocated")
    if not made:
        return
    memories = {facts.memory(op.result) for op in made}
    accesses = _plain_accesses(facts, memories, made) if in_warps else None
    with build.at_start(walk.body(facts.function)):
        heap = _Heap.start(share, 1 if accesses is None else WARP, give_up)
    with build.at_start(walk.body(grid)):
        heap.clear()
    for op in accesses or ():
        with build.before(op):
            rewrite.replace(op, _interleaved(op))
    for op in releases:
        with build.before(op):
            heap.free(op.operands[0])
        op.erase()
    for op in made:
        with build.before(op):
            rewrite.replace(op, [heap.allocate(op)])


def _plain_accesses(
    facts: Aliasing, memories: set[Memory], made: list[ir.Operation]
) -> list[ir.Operation] | None:
    """Return every access to scratch, if each is sure to be one and can be moved."""
    for memory in memories:
        sources = [op for op in memory.allocations if not types.holds_handles(op.result.type)]
        if not memory.is_local or not set(sources).issubset(made):
            return None
        if any(op.name == "memref.view" for x in memory.values for op in walk.users(x)):
            return None
    kinds = [types.cell(op.result.type) for op in made]
    if not all(cells.is_scalar(cell) and cell_bytes(cell) <= _WORD for cell in kinds):
        return None
    found = []
    for op in facts.ops:
        effects = facts.own_effects(op)
        if memories.isdisjoint(effects.reads | effects.writes):
            continue
        if op.name not in _ACCESSES or any(_rank(x.type) > 1 for x in (*op.operands, *op.results)):
            return None
        if not types.holds_handles(op.operands[_ACCESSES[op.name]].type):
            found.append(op)
    return found


def _rank(type_: ir.Type) -> int:
    return type_.rank or 2 if isinstance(type_, ir.VectorType) else 0


def _interleaved(op: ir.Operation) -> list[ir.Value]:
    buffer, *indices = list(op.operands)[_ACCESSES[op.name] :]
    corner = Cells.of(buffer).part(indices, ())
    per_word = _WORD // cell_bytes(types.cell(buffer.type))

    def place(step: int) -> list[ir.Value]:
        position = cells.add(corner.offset, step)
        if per_word == 1:
            return [build.index(cells.multiply(position, WARP))]
        word = build.arith("muli", build.arith("andi", position, -per_word), WARP)
        return [build.arith("addi", word, build.arith("andi", position, per_word - 1))]

    if op.name == "memref.load":
        return [buffers.load(corner.memory, place(0))]
    if op.name == "vector.load":
        steps = range(cells.length_of(op.result))
        return [cells.from_elements([buffers.load(corner.memory, place(k)) for k in steps])]
    stored = op.operands[0]
    if op.name == "memref.store":
        buffers.write(stored, corner.memory, place(0))
    else:
        for step in range(cells.length_of(stored)):
            buffers.write(cells.element(stored, step), corner.memory, place(step))
    return []


@dataclass(frozen=True)
class _Heap:
    """A thread's allocator. Positions count words from the start of its share, gaps included."""

    pointer: ir.Value
    words: ir.Value
    size: ir.Value
    pitch: int
    top: ir.Value
    first_free: ir.Value
    give_up: Callable[[ir.Value], None]

    @staticmethod
    def start(share: Share, pitch: int, give_up: Callable[[ir.Value], None]) -> _Heap:
        thread, block, size = map(threads.query, ("thread_id", "block_id", "block_dim"))
        number = build.arith("addi", build.arith("muli", block, size), thread)
        lane = build.arith("remui", number, pitch)
        words = build.arith("divui", share.size, _WORD)
        start = build.arith("muli", build.arith("subi", number, lane), words)
        pointer = threads.advance(share.pointer, build.arith("addi", start, lane))
        view = threads.buffer_at(pointer, types.memref([1 << 48], types.index()), 0, [1 << 48, 1])
        top, first_free = (buffers.allocate([], types.index(), "memref.alloca") for _ in range(2))
        return _Heap(pointer, view, share.size, pitch, top, first_free, give_up)

    def clear(self) -> None:
        buffers.write(build.index(0), self.top)
        buffers.write(build.index(_NONE), self.first_free)

    def allocate(self, op: ir.Operation) -> ir.Value:
        """Take the freed block of just this size, if there is one, or else a new one."""
        type_, sizes = op.result.type, walk.segments(op)[0]
        length = build.arith(
            "muli", build.arith("divui", block_bytes(op, sizes), _WORD), self.pitch
        )

        def goes_on(state: list[ir.Value]) -> tuple[ir.Value, list[ir.Value]]:
            differs = build.if_else(
                self._exists(state[1]),
                lambda: [build.cmpi("ne", buffers.load(self.words, [state[1]]), length)],
                lambda: [build.constant(0, types.integer(1))],
            )
            return differs.result, state

        first = [build.index(_NONE), buffers.load(self.first_free, [])]
        previous, found = build.while_loop(
            first, goes_on, lambda x: [x[1], self._next(x[1])]
        ).results
        block = build.if_else(
            self._exists(found), lambda: self._unlink(previous, found), lambda: self._grow(length)
        ).result
        extents = build.join_extents(types.shape(type_), sizes)
        strides: list[Extent] = [product(extents[axis + 1 :]) for axis in range(len(extents))]
        pointer = threads.advance(self.pointer, build.arith("addi", block, _HEADER * self.pitch))
        return threads.buffer_at(pointer, type_, 0, [*extents, *strides])

    def free(self, buffer: ir.Value) -> None:
        name = "memref.extract_aligned_pointer_as_index"
        address, start = (build.value(name, [x], types.index()) for x in (buffer, self.words))
        distance = build.arith("divui", build.arith("subi", address, start), _WORD)
        block = build.arith("subi", distance, _HEADER * self.pitch)
        end = build.arith("addi", block, buffers.load(self.words, [block]))
        choice = build.if_else(build.cmpi("eq", end, buffers.load(self.top, [])), list)
        with build.at_start(walk.body(choice)):
            buffers.write(block, self.top)
        with build.at_start(walk.body(choice, 1)):
            self._link(block, buffers.load(self.first_free, []))
            buffers.write(block, self.first_free)

    @staticmethod
    def _exists(block: ir.Value) -> ir.Value:
        return build.cmpi("ne", block, build.index(_NONE))

    def _next(self, block: ir.Value) -> ir.Value:
        return buffers.load(self.words, [build.arith("addi", block, self.pitch)])

    def _link(self, block: ir.Value, following: ir.Value) -> None:
        buffers.write(following, self.words, [build.arith("addi", block, self.pitch)])

    def _unlink(self, previous: ir.Value, block: ir.Value) -> list[ir.Value]:
        following = self._next(block)
        choice = build.if_else(self._exists(previous), list)
        with build.at_start(walk.body(choice)):
            self._link(previous, following)
        with build.at_start(walk.body(choice, 1)):
            buffers.write(following, self.first_free)
        return [block]

    def _grow(self, length: ir.Value) -> list[ir.Value]:
        block = buffers.load(self.top, [])
        end = build.arith("addi", block, length)
        wanted = build.arith("muli", build.arith("divui", end, self.pitch), _WORD)
        with build.at_start(walk.body(build.if_else(build.cmpi("ugt", wanted, self.size), list))):
            self.give_up(wanted)
        buffers.write(end, self.top)
        buffers.write(length, self.words, [block])
        return [block]
