"""Allocates once, before a loop, the buffers that each iteration would allocate and free.

for %i: %m = alloc(%n); use %m; dealloc %m     =>     %m = alloc(%n); (for %i: use %m); dealloc %m
"""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.indices import is_inside, is_invariant
from enzyme_mlir.autodiff.iterations import hoisted
from enzyme_mlir.codegen.parallel.tasks import INDEPENDENT
from enzyme_mlir.codegen.placement import release_of
from enzyme_mlir.ir import build, walk


def hoist_allocations(module: ir.Operation) -> None:
    for op in walk.named(module, "memref.alloc"):
        loop = op.block.owner.operation
        if (
            loop.name == "scf.for"
            and INDEPENDENT not in loop.attributes
            and len(op.operands)
            and all(is_invariant(extent, loop) for extent in op.operands)
            and all(_is_harmless(extent, loop) for extent in op.operands)
            and (release := release_of(op)) is not None
            and release.operands[0] == op.result
        ):
            _hoist(op, release, loop)


def _is_harmless(value: ir.Value, loop: ir.Operation) -> bool:
    """Whether an invariant can be computed before a loop that may have no iterations."""
    if not is_inside(value, loop):
        return True
    op = value.owner.operation
    is_safe = op.name == "memref.dim" or behaviour.is_speculatable(op)
    return is_safe and all(_is_harmless(operand, loop) for operand in op.operands)


def _hoist(op: ir.Operation, release: ir.Operation, loop: ir.Operation) -> None:
    with build.before(loop):
        # The sizes of a loop that never runs may be anything.
        runs = build.cmpi("ult" if "unsignedCmp" in loop.attributes else "slt", *loop.operands[:2])
        for position, extent in enumerate(op.operands):
            op.operands[position] = build.select(runs, hoisted(extent, loop), build.index(0))
    op.move_before(loop)
    release.move_after(loop)
