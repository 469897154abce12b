"""The buffers of a thread that do not fit its registers, such as long tapes.

They lie in one device buffer, of which each thread has an equal share. The shares of a warp are
interleaved word by word, or by half words if no element is larger, so that its threads reach the
same element of their buffers in one transaction. A block of a share has two words, its size and the
next free block, and then its elements.

    %tape = memref.alloc(%n)             %tape = a block of this thread's share
    memref.load %tape[%i]        ==>     memref.load %tape[32 * %i]

A dry run takes the same blocks, but only those two words of each whose elements it never reads.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from mlir import ir

from enzyme_mlir.analysis.aliasing import Aliasing, Memory
from enzyme_mlir.analysis.reductions import LARGEST
from enzyme_mlir.backends.cuda import staged_sums, status, threads
from enzyme_mlir.backends.cuda.chip import ALIGNMENT, WARP
from enzyme_mlir.backends.cuda.kernels import DRY_RUN, Kernel, kernels
from enzyme_mlir.codegen import simd
from enzyme_mlir.codegen.simd import Elements
from enzyme_mlir.errors import error_at
from enzyme_mlir.ir import buffers, build, rewrite, types, walk
from enzyme_mlir.ir.addresses import element_bytes
from enzyme_mlir.launcher import plan

SIZE_ONLY = "enzyme.size_only"
"""Marks an allocation whose elements a dry run does not read."""

_WORD, _HALF = 8, 4
_HEADER = 2
_NONE = -1
_MAX_BYTES = 1 << 48
_ACCESSES = {"memref.load": 0, "memref.store": 1, "vector.load": 0, "vector.store": 1}
"""The position of the buffer among the operands."""


def allocations(function: ir.Operation) -> list[ir.Operation]:
    """Return the ops that need scratch, once the small buffers are on the stack."""
    found = walk.named(function, "memref.alloc", "memref.alloca")
    return [op for op in found if op.name == "memref.alloc" or len(op.operands)]


def block_bytes(op: ir.Operation, sizes: list[ir.Value]) -> ir.Value:
    """Build the bytes of scratch that an allocation takes, given its dynamic extents."""
    type_ = op.result.type
    extents = [*build.join_extents(types.shape(type_), sizes), element_bytes(types.element(type_))]
    size = build.arith("maxsi", build.product(extents), 0)
    padded = build.arith("addi", size, _HEADER * _WORD + ALIGNMENT - 1)
    return build.arith("andi", padded, -ALIGNMENT)


def lower_scratch(module: ir.Operation) -> None:
    for kernel in kernels(module):
        if allocations(kernel.function) or walk.named(kernel.function, "memref.dealloc"):
            _lower_allocations(kernel)


def _lower_allocations(kernel: Kernel) -> None:
    facts, made, in_warps = kernel.facts(), allocations(kernel.function), kernel.block_size > 1
    releases = walk.named(kernel.function, "memref.dealloc")
    for op in releases:
        if not facts.memory(op.operands[0]).allocations:
            raise error_at(op, "a GPU's thread can free only the buffers that it allocated")
    memories = {facts.memory(op.result) for op in made}
    accesses = _plain_accesses(facts, memories, made) if in_warps else None
    is_narrow = all(element_bytes(types.element(op.result.type)) <= _HALF for op in made)
    unit = _HALF if is_narrow and accesses is not None else _WORD
    with build.before(kernel.grid):
        peak = status.word(kernel, plan.COUNTED) if DRY_RUN in kernel.function.attributes else None
    with build.at_start(walk.body(kernel.function)):
        heap = _Heap.start(kernel, peak, 1 if accesses is None else WARP, unit)
    with build.at_start(walk.body(kernel.grid)):
        heap.clear()
    for op in accesses or ():
        with build.before(op):
            rewrite.replace(op, _interleaved(op, unit))
    for op in releases:
        with build.before(op):
            heap.free(op.operands[0])
        op.erase()
    for op in made:
        with build.before(op):
            _check_size(op)
            rewrite.replace(op, [heap.allocate(op)])
    if peak is not None and in_warps:
        staged_sums.stage_sum(kernel, peak, walk.users(peak), LARGEST)


def _check_size(op: ir.Operation) -> None:
    """A negative extent, or a product that wraps round, would get a block that is too small."""
    type_ = op.result.type
    static = math.prod(max(n, 1) for n in types.shape(type_)) * element_bytes(types.element(type_))
    room = build.index(_MAX_BYTES // static)
    for extent in walk.segments(op)[0]:
        build.require(build.cmpi("ule", extent, room), "cannot allocate this buffer")
        room = build.arith("divui", room, build.arith("maxui", extent, 1))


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
    kinds = [types.element(op.result.type) for op in made]
    if not all(simd.is_scalar(element) and element_bytes(element) <= _WORD for element in kinds):
        return None
    found = []
    for op in facts.ops:
        effects = facts.own_effects(op)
        if memories.isdisjoint(effects.reads | effects.writes):
            continue
        moved = [x.type for x in (*op.operands, *op.results) if isinstance(x.type, ir.VectorType)]
        if op.name not in _ACCESSES or any(x.rank != 1 for x in moved):
            return None
        if not types.holds_handles(op.operands[_ACCESSES[op.name]].type):
            found.append(op)
    return found


def _interleaved(op: ir.Operation, unit: int) -> list[ir.Value]:
    buffer, *indices = list(op.operands)[_ACCESSES[op.name] :]
    corner = Elements.of(buffer).part(indices, ())
    per_unit = unit // element_bytes(types.element(buffer.type))

    def place(step: int) -> list[ir.Value]:
        position = build.add(corner.offset, step)
        if per_unit == 1:
            return [build.index(build.multiply(position, WARP))]
        start = build.arith("muli", build.arith("andi", position, -per_unit), WARP)
        return [build.arith("addi", start, build.arith("andi", position, per_unit - 1))]

    if op.name == "memref.load":
        return [buffers.load(corner.memory, place(0))]
    if op.name == "vector.load":
        steps = range(simd.length_of(op.result))
        return [simd.from_elements([buffers.load(corner.memory, place(k)) for k in steps])]
    stored = op.operands[0]
    if op.name == "memref.store":
        buffers.write(stored, corner.memory, place(0))
    else:
        for step in range(simd.length_of(stored)):
            buffers.write(simd.element(stored, step), corner.memory, place(step))
    return []


@dataclass(frozen=True)
class _Heap:
    """A thread's allocator. Positions count words from the start of its share, gaps included."""

    kernel: Kernel
    peak: ir.Value | None
    """In a dry run: the word that gets the most bytes that any thread would have in use."""
    pointer: ir.Value
    units: ir.Value
    pitch: int
    top: ir.Value
    counted: ir.Value
    """Where the top would be if every block had its full length."""
    first_free: ir.Value

    @staticmethod
    def start(kernel: Kernel, peak: ir.Value | None, pitch: int, unit: int) -> _Heap:
        thread, block, size = map(threads.query, ("thread_id", "block_id", "block_dim"))
        number = build.arith("addi", build.arith("muli", block, size), thread)
        lane = build.arith("remui", number, pitch)
        words = build.arith("divui", kernel.scratch_bytes, _WORD)
        start = build.arith("muli", build.arith("subi", number, lane), words)
        pointer = threads.advance(threads.advance(kernel.scratch, start), lane, unit)
        type_ = types.memref([1 << 48], types.integer(8 * unit))
        view = threads.buffer_at(pointer, type_, 0, [1 << 48, 1])
        state = (buffers.allocate([], types.index(), "memref.alloca") for _ in range(3))
        return _Heap(kernel, peak, pointer, view, pitch, *state)

    def clear(self) -> None:
        buffers.write(build.index(0), self.top)
        buffers.write(build.index(0), self.counted)
        buffers.write(build.index(_NONE), self.first_free)

    def allocate(self, op: ir.Operation) -> ir.Value:
        """Take the freed block of just this size and kind, if there is one, or else a new one."""
        type_, sizes = op.result.type, walk.segments(op)[0]
        words = build.arith("divui", block_bytes(op, sizes), _WORD)
        # A length is even, so its last bit is free to say that only the size matters.
        length = build.arith("muli", words, self.pitch)
        label = build.arith("ori", length, int(SIZE_ONLY in op.attributes))

        def goes_on(state: list[ir.Value]) -> tuple[ir.Value, list[ir.Value]]:
            differs = build.if_else(
                self._exists(state[1]),
                lambda: [build.cmpi("ne", self._word(state[1]), label)],
                lambda: [build.truth(False)],
            )
            return differs.result, state

        first = [build.index(_NONE), buffers.load(self.first_free, [])]
        search = build.while_loop(first, goes_on, lambda x: [x[1], self._next(x[1])])
        previous, found = search.results
        reuse, grow = partial(self._unlink, previous, found), partial(self._grow, label)
        block = build.if_else(self._exists(found), reuse, grow).result
        extents = build.join_extents(types.shape(type_), sizes)
        strides = [build.product(extents[axis + 1 :]) for axis in range(len(extents))]
        pointer = threads.advance(self.pointer, build.arith("addi", block, _HEADER * self.pitch))
        return threads.buffer_at(pointer, type_, 0, [*extents, *strides])

    def free(self, buffer: ir.Value) -> None:
        name = "memref.extract_aligned_pointer_as_index"
        address, start = (build.value(name, [x], types.index()) for x in (buffer, self.units))
        distance = build.arith("divui", build.arith("subi", address, start), _WORD)
        block = build.arith("subi", distance, _HEADER * self.pitch)
        length, taken = self._lengths(self._word(block))
        end = build.arith("addi", block, taken)
        choice = build.if_else(build.cmpi("eq", end, buffers.load(self.top, [])), list)
        with build.at_start(walk.body(choice)):
            buffers.write(block, self.top)
            buffers.write(build.arith("subi", buffers.load(self.counted, []), length), self.counted)
        with build.at_start(walk.body(choice, 1)):
            self._link(block, buffers.load(self.first_free, []))
            buffers.write(block, self.first_free)

    def _parts(self, position: ir.Value) -> Iterator[tuple[ir.Value, int]]:
        """Yield where each unit of a word lies, and how many of the word's bits come before it."""
        bits = simd.width(self.units.type)
        first = build.arith("muli", position, 64 // bits)
        for part in range(64 // bits):
            yield build.arith("addi", first, part * self.pitch), part * bits

    def _word(self, position: ir.Value) -> ir.Value:
        word = build.index(0)
        for place, shift in self._parts(position):
            part = build.cast_integer(buffers.load(self.units, [place]), word.type, unsigned=True)
            word = build.arith("ori", word, build.arith("shli", part, shift))
        return word

    def _set_word(self, position: ir.Value, word: ir.Value) -> None:
        for place, shift in self._parts(position):
            part = build.cast_integer(
                build.arith("shrui", word, shift), types.element(self.units.type)
            )
            buffers.write(part, self.units, [place])

    @staticmethod
    def _exists(block: ir.Value) -> ir.Value:
        return build.cmpi("ne", block, _NONE)

    def _next(self, block: ir.Value) -> ir.Value:
        return self._word(build.arith("addi", block, self.pitch))

    def _link(self, block: ir.Value, following: ir.Value) -> None:
        self._set_word(build.arith("addi", block, self.pitch), following)

    def _unlink(self, previous: ir.Value, block: ir.Value) -> list[ir.Value]:
        following = self._next(block)
        choice = build.if_else(self._exists(previous), list)
        with build.at_start(walk.body(choice)):
            self._link(previous, following)
        with build.at_start(walk.body(choice, 1)):
            buffers.write(following, self.first_free)
        return [block]

    def _lengths(self, label: ir.Value) -> tuple[ir.Value, ir.Value]:
        """Return the length of a block, and how much of that it takes in this kernel."""
        length = build.arith("andi", label, -2)
        if self.peak is None:
            return length, length
        is_header_only = build.cmpi("ne", length, label)
        return length, build.select(is_header_only, build.index(_HEADER * self.pitch), length)

    def _bytes(self, end: ir.Value) -> ir.Value:
        return build.arith("muli", build.arith("divui", end, self.pitch), _WORD)

    def _grow(self, label: ir.Value) -> list[ir.Value]:
        block, (length, taken) = buffers.load(self.top, []), self._lengths(label)
        end = build.arith("addi", block, taken)
        wanted = self._bytes(end)
        with threads.only_if(build.cmpi("ugt", wanted, self.kernel.scratch_bytes)):
            status.stop(self.kernel, plan.LACKED, wanted)
        buffers.write(end, self.top)
        self._set_word(block, label)
        counted = build.arith("addi", buffers.load(self.counted, []), length)
        buffers.write(counted, self.counted)
        if self.peak is not None:
            status.raise_to(self.peak, self._bytes(counted))
        return [block]
