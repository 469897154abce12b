"""Making a kernel's atomic updates few.

A small buffer that a kernel only adds to is summed in each thread's registers, then in each block's
shared memory, and only then atomically in the buffer itself. A larger one skips the first stage or
both.
"""

from __future__ import annotations

from dataclasses import dataclass

from mlir import ir

from enzyme_mlir.analysis.aliasing import Aliasing
from enzyme_mlir.backends.cuda import combiners, threads
from enzyme_mlir.backends.cuda.combiners import Combiner
from enzyme_mlir.backends.cuda.grids import each
from enzyme_mlir.backends.cuda.threads import SharedMemory
from enzyme_mlir.codegen import simd
from enzyme_mlir.codegen.simd import Elements
from enzyme_mlir.dialect.generated_ops import AtomicKind
from enzyme_mlir.errors import error_at
from enzyme_mlir.ir import buffers, build, rewrite, types, walk
from enzyme_mlir.ir.build import Extent

_THREAD_ELEMENTS = 32
_BLOCK_ELEMENTS = 1024
_RENAMED = {"maxs": "maxsi", "maxu": "maxui", "mins": "minsi", "minu": "minui"}


def drop_private_atomics(facts: Aliasing) -> None:
    """A thread's own memory needs no atomics, and its local memory has none."""
    for op in walk.named(facts.function, "memref.atomic_rmw", "memref.generic_atomic_rmw"):
        is_generic = op.name == "memref.generic_atomic_rmw"
        buffer, *indices = list(op.operands)[not is_generic :]
        memory = facts.memory(buffer)
        if not memory.is_local and any(x.name == "memref.alloca" for x in memory.allocations):
            problem = (
                "a GPU cannot atomically update a buffer that is only sometimes a thread's own"
            )
            raise error_at(op, problem)
        if memory.is_local:
            with build.before(op):
                old = buffers.load(buffer, indices)
                new = (
                    rewrite.move_block(walk.body(op), [old])[0] if is_generic else _update(op, old)
                )
                buffers.write(new, buffer, indices)
            rewrite.replace(op, [old])


def _update(op: ir.Operation, old: ir.Value) -> ir.Value:
    name = AtomicKind(ir.IntegerAttr(op.attributes["kind"]).value).name.lower()
    if name == "assign":
        return op.operands[0]
    return build.value(f"arith.{_RENAMED.get(name, name)}", [old, op.operands[0]])


def stage_sums(facts: Aliasing, grid: ir.Operation, shared: SharedMemory) -> None:
    found = []
    for memory in facts.memories():
        if len(memory.arguments) == 1 and not (memory.shared or memory.allocations):
            effects = ((op, facts.own_effects(op)) for op in facts.ops)
            ops = [op for op, x in effects if memory in x.reads | x.writes]
            kinds = set(map(combiners.of_atomic, ops))
            if len(kinds) == 1 and (combiner := kinds.pop()) is not None:
                found.append(
                    (walk.body(facts.function).arguments[memory.arguments[0]], ops, combiner)
                )
    for root, ops, combiner in found:
        stage_sum(grid, root, ops, combiner, shared)


def stage_sum(
    grid: ir.Operation,
    root: ir.Value,
    ops: list[ir.Operation],
    combiner: Combiner,
    shared: SharedMemory,
) -> None:
    """Stage `ops`, which are all the accesses to the buffer `root`."""
    with build.before(grid):
        whole = Elements.of(root)
        span = _span(whole, build.dims(root))
    room = span if isinstance(span, int) else _BLOCK_ELEMENTS
    if 0 < room <= _BLOCK_ELEMENTS and shared.size([room], types.element(root.type)) <= shared.room:
        _Sum(grid, whole, span, combiner).stage(ops, room, shared)


def _span(whole: Elements, extents: list[Extent]) -> Extent:
    span: Extent = 1
    for extent, stride in zip(extents, whole.strides, strict=True):
        span = simd.add(span, simd.multiply(simd.add(extent, -1), stride))
    return span


@dataclass(frozen=True)
class _Sum:
    grid: ir.Operation
    whole: Elements
    span: Extent
    combiner: Combiner

    def stage(self, ops: list[ir.Operation], room: int, shared: SharedMemory) -> None:
        combiner, element = self.combiner, types.element(self.whole.memory.type)
        with build.before(self.grid):
            first, step = threads.query("thread_id"), threads.query("block_dim")
            identity, block = combiner.identity(element), shared.allocate([room], element)
            fits = build.cmpi("sle", build.index(self.span), build.index(room))
            end = build.select(fits, build.index(self.span), build.index(0))
            each(first, end, step, lambda k: buffers.write(identity, block, [k]))
            threads.barrier()
            own = (
                buffers.allocate([room], element, "memref.alloca")
                if room <= _THREAD_ELEMENTS
                else None
            )
            if own is not None:
                each(0, room, 1, lambda k: buffers.write(identity, own, [k]))
        for op in ops:
            self._redirect(op, block, own, fits)
        with build.before(walk.terminator(self.grid.block)):
            if own is not None:
                each(0, room, 1, lambda k: self._pass_on(own, k, block, 0))
            threads.barrier()
            target = self.whole
            each(first, end, step, lambda k: self._pass_on(block, k, target.memory, target.offset))

    def _redirect(
        self, op: ir.Operation, block: ir.Value, own: ir.Value | None, fits: ir.Value
    ) -> None:
        term, buffer, *indices = op.operands
        with build.before(op):
            offset = Elements.of(buffer).part(indices, ()).offset
            place = [build.arith("subi", offset, self.whole.offset)]
            choice = build.if_else(fits, list)
        with build.at_start(walk.body(choice)):
            if own is None:
                self.combiner.atomically(term, block, place)
            else:
                self.combiner.plainly(term, own, place)
        op.move_before(walk.terminator(walk.body(choice, 1)))

    def _pass_on(
        self, source: ir.Value, position: ir.Value, target: ir.Value, offset: Extent
    ) -> None:
        """Add one element to the next stage, unless nothing was added to it."""
        total = buffers.load(source, [position])
        pair = [total, self.combiner.identity(total.type)]
        if isinstance(total.type, ir.FloatType):
            pair = [
                build.value("arith.bitcast", [x], types.integer(total.type.width)) for x in pair
            ]
        with build.at_start(walk.body(build.if_else(build.cmpi("ne", *pair), list))):
            self.combiner.atomically(total, target, [build.index(simd.add(position, offset))])
