"""Giving the iterations of each kernel's loop to its threads, or to its blocks.

    scf.for %i = 0 to %n step 1      ==>      scf.for %i = this thread to %n step all threads

An iteration that stands for a block of a `gpu.launch` gets a whole block. Its threads share each
loop marked `THREADS`, and meet at a barrier after it. They all compute what lies between those
loops, except that thread 0 alone writes. Buffers there are shared memory.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.aliasing import Aliasing
from enzyme_mlir.analysis.joins import BLOCKS_MARK, STRUCTURED, Range
from enzyme_mlir.backends.cuda import threads
from enzyme_mlir.backends.cuda.chip import MAX_BLOCK_THREADS, WARP
from enzyme_mlir.backends.cuda.kernels import BLOCK_SIZE, Kernel, kernels
from enzyme_mlir.backends.cuda.threads import SharedMemory
from enzyme_mlir.codegen.grids.grid_loops import THREADS
from enzyme_mlir.codegen.placement import release_of
from enzyme_mlir.ir import build, rewrite, types, walk


@dataclass
class _Parts:
    loops: list[ir.Operation] = field(default_factory=list)
    writers: list[ir.Operation] = field(default_factory=list)
    allocations: list[ir.Operation] = field(default_factory=list)
    reads: bool = False


def distribute_grids(module: ir.Operation) -> None:
    for kernel in kernels(module):
        grid, size = kernel.grid, kernel.block_size
        together = _cooperate(kernel) if BLOCKS_MARK in grid.attributes else None
        with build.before(grid):
            first, step = threads.query("block_id"), threads.query("grid_dim")
            if together is None:
                count = threads.query("block_dim")
                first = build.arith("muli", first, count)
                first = build.arith("addi", first, threads.query("thread_id"))
                step = build.arith("muli", step, count)
        grid.operands[0], grid.operands[2] = first, step
        kernel.function.attributes[BLOCK_SIZE] = build.i64(together or size)
        detail = f" of {together or size} threads per block"
        if together is None and BLOCKS_MARK in grid.attributes:
            del grid.attributes[BLOCKS_MARK]
            detail += ", each of which does the work of a whole block of the launch"
        kernel.remark(grid, detail)


def _cooperate(kernel: Kernel) -> int | None:
    """Return the size of a block, or None, with nothing changed, if one thread must do it all."""
    parts, shared = _Parts(), SharedMemory(kernel.function)
    if not _sort(kernel.facts(), walk.body(kernel.grid), parts) or not parts.loops:
        return None
    kinds = [
        (types.shape(op.result.type), types.element(op.result.type)) for op in parts.allocations
    ]
    if sum(shared.size(*kind) for kind in kinds) > shared.room:
        return None
    counts = [Range.of(loop).static_count() or MAX_BLOCK_THREADS for loop in parts.loops]
    for op, kind in zip(parts.allocations, kinds, strict=True):
        if (release := release_of(op)) is not None:
            release.erase()
        with build.before(op):
            rewrite.replace(op, [shared.allocate(*kind)])
    for op in (*parts.loops, *parts.writers):
        with build.after(op):
            threads.barrier()
        with build.before(op):
            if parts.reads:
                threads.barrier()
            if THREADS in op.attributes:
                op.operands[0], op.operands[2] = map(threads.query, ("thread_id", "block_dim"))
            else:
                with threads.only_if(threads.is_first()):
                    rewrite.move_here(op)
    return -(-min(max(counts), MAX_BLOCK_THREADS) // WARP) * WARP


def _sort(facts: Aliasing, block: ir.Block, parts: _Parts) -> bool:
    for op in walk.ops(block):
        effects = facts.effects(op)
        if THREADS in op.attributes:
            parts.loops.append(op)
        elif any(THREADS in inner.attributes for inner in walk.named(op, "scf.for")):
            if op.name not in STRUCTURED or not all(
                _sort(facts, x, parts) for x in walk.blocks(op)
            ):
                return False
        elif op.name in behaviour.ALLOCATIONS:
            type_ = op.result.type
            is_plain = types.is_memref(type_) and types.has_identity_layout(type_)
            if (
                not is_plain
                or len(op.operands)
                or (op.name == "memref.alloc" and not release_of(op))
            ):
                return False
            parts.allocations.append(op)
        elif effects.writes:
            if any(map(walk.is_used, op.results)):
                return False
            parts.writers.append(op)
        elif behaviour.handles(op.results) and len(op.regions):
            return False
        else:
            parts.reads |= bool(effects.reads)
    return True
