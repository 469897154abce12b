"""Making a kernel's atomic updates few.

A small buffer that a kernel only adds to is summed in each thread's registers, then in each block's
shared memory, and only then atomically in the buffer itself. A larger one skips the first stage or
both.

    scf.for %i {                                 scf.for %i { %own[%k] += %x }
      atomic_rmw addf %x, %sums[%k]      ==>     atomically, %block[:] += %own[:]; barrier
    }                                            atomically, %sums[:] += %block[:]
"""

from __future__ import annotations

from functools import partial

from mlir import ir

from enzyme_mlir.analysis.reductions import Reduction, of_atomic
from enzyme_mlir.backends.cuda import threads
from enzyme_mlir.backends.cuda.kernels import Kernel, kernels
from enzyme_mlir.backends.cuda.threads import SharedMemory
from enzyme_mlir.codegen import simd
from enzyme_mlir.codegen.parallel.carries import has_atomics
from enzyme_mlir.codegen.simd import Elements
from enzyme_mlir.ir import buffers, build, types, walk
from enzyme_mlir.ir.build import Extent

_THREAD_ELEMENTS = 32
_BLOCK_ELEMENTS = 1024


def stage_sums(module: ir.Operation) -> None:
    for kernel in kernels(module):
        if kernel.block_size > 1 and walk.named(kernel.function, "memref.atomic_rmw"):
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
    element, shared = types.element(root.type), SharedMemory(kernel.function)
    with build.before(kernel.grid):
        whole = Elements.of(root)
        span: Extent = 1
        for extent, stride in zip(build.dims(root), whole.strides, strict=True):
            span = build.add(span, build.multiply(build.add(extent, -1), stride))
    room, own = span if isinstance(span, int) else _BLOCK_ELEMENTS, None
    if not 0 < room <= _BLOCK_ELEMENTS or shared.size([room], element) > shared.room:
        return
    with build.before(kernel.grid):
        first, step = threads.query("thread_id"), threads.query("block_dim")
        identity, block = reduction.identity(element), shared.allocate([room], element)
        fits = build.cmpi("sle", span, room)
        end = build.select(fits, build.index(span), build.index(0))
        build.each(first, end, step, lambda k: buffers.write(identity, block, [k]))
        threads.barrier()
        if room <= _THREAD_ELEMENTS:
            own = buffers.allocate([room], element, "memref.alloca")
            build.each(0, room, 1, lambda k: buffers.write(identity, own, [k]))
    where = "shared memory" if own is None else "registers and shared memory"
    limit = "" if isinstance(span, int) else f" if it has at most {room} elements"
    for op in ops:
        kernel.remark(op, f", with its sum staged in {where}{limit}")
        term, buffer, *indices = op.operands
        with build.before(op):
            offset = Elements.of(buffer).part(indices, ()).offset
            place = [build.arith("subi", offset, whole.offset)]
            choice = build.if_else(fits, list)
        op.move_before(walk.terminator(walk.body(choice, 1)))
        with build.at_start(walk.body(choice)):
            if own is None:
                reduction.atomically(term, block, place)
            else:
                buffers.write(reduction.apply(buffers.load(own, place), term), own, place)
    with build.before(walk.terminator(kernel.grid.block)):
        if own is not None:
            build.each(0, room, 1, partial(_pass_on, reduction, own, block, 0))
        threads.barrier()
        build.each(
            first, end, step, partial(_pass_on, reduction, block, whole.memory, whole.offset)
        )


def _pass_on(
    reduction: Reduction, source: ir.Value, target: ir.Value, offset: Extent, position: ir.Value
) -> None:
    """Add one element to the next stage, unless nothing was added to it."""
    total = buffers.load(source, [position])
    with threads.only_if(simd.differ(total, reduction.identity(total.type))):
        reduction.atomically(total, target, [build.index(build.add(position, offset))])
