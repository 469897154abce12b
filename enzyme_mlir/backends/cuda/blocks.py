"""Running each iteration of a grid on a whole block, as the `gpu.launch` that it came from did.

The threads share each loop marked `THREADS`, and meet at a barrier after it. They all compute what
lies between those loops, except that thread 0 alone writes. Buffers there are shared memory.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.aliasing import Aliasing
from enzyme_mlir.analysis.joins import STRUCTURED, Range
from enzyme_mlir.backends.cuda import threads
from enzyme_mlir.backends.cuda.grids import THREADS
from enzyme_mlir.backends.cuda.threads import SharedMemory
from enzyme_mlir.codegen.placement import release_of
from enzyme_mlir.ir import build, rewrite, types, walk
from enzyme_mlir.launcher.plan import WARP

_MAX_THREADS = 256
"""Each of this many threads can still have every register that a thread can name."""


@dataclass
class _Parts:
    loops: list[ir.Operation] = field(default_factory=list)
    writers: list[ir.Operation] = field(default_factory=list)
    allocations: list[ir.Operation] = field(default_factory=list)
    reads: bool = False


def cooperate(facts: Aliasing, grid: ir.Operation, shared: SharedMemory) -> int | None:
    """Return the threads of a block, or None, with nothing changed, if an iteration needs one
    thread.
    """
    parts = _Parts()
    if not _sort(facts, walk.body(grid), parts) or not parts.loops:
        return None
    kinds = [
        (types.shape(op.result.type), types.element(op.result.type)) for op in parts.allocations
    ]
    if sum(shared.size(*kind) for kind in kinds) > shared.room:
        return None
    counts = [Range.of(loop).static_count() or _MAX_THREADS for loop in parts.loops]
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
                is_first = build.cmpi("eq", threads.query("thread_id"), build.index(0))
                op.move_before(walk.terminator(walk.body(build.if_else(is_first, list))))
    return -(-min(max(counts), _MAX_THREADS) // WARP) * WARP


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
