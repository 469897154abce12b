"""Making a kernel's atomic updates few.

A small buffer that a kernel only adds to is summed in each thread's registers, then in each block's
shared memory, and only then atomically in the buffer itself. A larger one skips the first stage or
both.

    scf.for %i {                                 scf.for %i { %own[%k] += %x }
      atomic_rmw addf %x, %sums[%k]      ==>     atomically, %block[:] += %own[:]; barrier
    }                                            atomically, %sums[:] += %block[:]
"""

from __future__ import annotations

from dataclasses import dataclass

from mlir import ir

from enzyme_mlir.analysis.reductions import Reduction, of_atomic
from enzyme_mlir.backends.cuda import threads
from enzyme_mlir.backends.cuda.kernels import Kernel, kernels
from enzyme_mlir.backends.cuda.threads import SharedMemory
from enzyme_mlir.codegen.parallel.carries import has_atomics
from enzyme_mlir.codegen.simd import Elements
from enzyme_mlir.errors import error_at
from enzyme_mlir.ir import buffers, build, rewrite, types, walk
from enzyme_mlir.ir.build import Extent

_THREAD_ELEMENTS = 32
_BLOCK_ELEMENTS = 1024
_ATOMICS = ("memref.atomic_rmw", "memref.generic_atomic_rmw")


def drop_private_atomics(module: ir.Operation) -> None:
    """A thread's own memory needs no atomics, and its local memory has none.

    memref.atomic_rmw addf %x, %own[]     ==>     memref.store (memref.load %own[]) + %x, %own[]
    """
    for kernel in (x for x in kernels(module) if walk.named(x.function, *_ATOMICS)):
        facts = kernel.facts()
        for op in walk.named(kernel.function, *_ATOMICS):
            buffer, *indices = list(op.operands)[op.name == "memref.atomic_rmw" :]
            memory = facts.memory(buffer)
            if memory.is_local:
                with build.before(op):
                    old = buffers.load(buffer, indices)
                    buffers.write(_updated(op, old), buffer, indices)
                rewrite.replace(op, [old])
            elif any(x.name == "memref.alloca" for x in memory.allocations):
                problem = "a buffer that is only sometimes a thread's own"
                raise error_at(op, f"a GPU cannot atomically update {problem}")
            else:
                kernel.remark(op, ", with an atomic update")


def _updated(op: ir.Operation, old: ir.Value) -> ir.Value:
    if op.name == "memref.generic_atomic_rmw":
        return rewrite.move_block(walk.body(op), [old])[0]
    reduction = of_atomic(op)
    return op.operands[0] if reduction is None else reduction.apply(old, op.operands[0])


def stage_sums(module: ir.Operation) -> None:
    for kernel in kernels(module):
        if kernel.block_size > 1 and walk.named(kernel.function, *_ATOMICS):
            for root, ops, reduction in _sums(kernel):
                stage_sum(kernel, root, ops, reduction)


def _sums(kernel: Kernel) -> list[tuple[ir.Value, list[ir.Operation], Reduction]]:
    """Return each argument that `kernel` only reduces into, with the ops that do."""
    facts, found = kernel.facts(), []
    for memory in facts.memories():
        if len(memory.arguments) == 1 and not (memory.shared or memory.allocations):
            effects = ((op, facts.own_effects(op)) for op in facts.ops)
            ops = [op for op, x in effects if memory in x.reads | x.writes]
            kinds = set(map(of_atomic, ops))
            if len(kinds) == 1 and (reduction := kinds.pop()) is not None:
                root = walk.body(kernel.function).arguments[memory.arguments[0]]
                if has_atomics(root.type) and not any(walk.is_used(op.result) for op in ops):
                    found.append((root, ops, reduction))
    return found


def stage_sum(
    kernel: Kernel, root: ir.Value, ops: list[ir.Operation], reduction: Reduction
) -> None:
    """Stage `ops`, which are all the accesses to the buffer `root`."""
    with build.before(kernel.grid):
        whole = Elements.of(root)
        span = _span(whole, build.dims(root))
    room, shared = span if isinstance(span, int) else _BLOCK_ELEMENTS, SharedMemory(kernel.function)
    if 0 < room <= _BLOCK_ELEMENTS and shared.size([room], types.element(root.type)) <= shared.room:
        where = "registers and shared memory" if room <= _THREAD_ELEMENTS else "shared memory"
        limit = "" if isinstance(span, int) else f" if it has at most {room} elements"
        for op in ops:
            kernel.remark(op, f", with its sum staged in {where}{limit}")
        _Sum(kernel.grid, whole, span, reduction).stage(ops, room, shared)


def _span(whole: Elements, extents: list[Extent]) -> Extent:
    span: Extent = 1
    for extent, stride in zip(extents, whole.strides, strict=True):
        span = build.add(span, build.multiply(build.add(extent, -1), stride))
    return span


@dataclass(frozen=True)
class _Sum:
    grid: ir.Operation
    whole: Elements
    span: Extent
    reduction: Reduction

    def stage(self, ops: list[ir.Operation], room: int, shared: SharedMemory) -> None:
        reduction, element = self.reduction, types.element(self.whole.memory.type)
        with build.before(self.grid):
            first, step = threads.query("thread_id"), threads.query("block_dim")
            identity, block = reduction.identity(element), shared.allocate([room], element)
            fits = build.cmpi("sle", build.index(self.span), build.index(room))
            end = build.select(fits, build.index(self.span), build.index(0))
            build.each(first, end, step, lambda k: buffers.write(identity, block, [k]))
            threads.barrier()
            own = (
                buffers.allocate([room], element, "memref.alloca")
                if room <= _THREAD_ELEMENTS
                else None
            )
            if own is not None:
                build.each(0, room, 1, lambda k: buffers.write(identity, own, [k]))
        for op in ops:
            self._redirect(op, block, own, fits)
        with build.before(walk.terminator(self.grid.block)):
            if own is not None:
                build.each(0, room, 1, lambda k: self._pass_on(own, k, block, 0))
            threads.barrier()
            target = self.whole
            build.each(
                first, end, step, lambda k: self._pass_on(block, k, target.memory, target.offset)
            )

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
                self.reduction.atomically(term, block, place)
            else:
                buffers.write(self.reduction.apply(buffers.load(own, place), term), own, place)
        op.move_before(walk.terminator(walk.body(choice, 1)))

    def _pass_on(
        self, source: ir.Value, position: ir.Value, target: ir.Value, offset: Extent
    ) -> None:
        """Add one element to the next stage, unless nothing was added to it."""
        total = buffers.load(source, [position])
        pair = [total, self.reduction.identity(total.type)]
        if isinstance(total.type, ir.FloatType):
            pair = [
                build.value("arith.bitcast", [x], types.integer(total.type.width)) for x in pair
            ]
        with threads.only_if(build.cmpi("ne", *pair)):
            self.reduction.atomically(total, target, [build.index(build.add(position, offset))])
