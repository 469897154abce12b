"""Keeps the stack from growing with the iterations of a loop.

MLIR's lowering frees an alloca only at the end of a function or a `memref.alloca_scope`. But its
canonicalization dissolves a scope in an `scf.for`, and it cannot lower a scope that holds a loop.
So the transforms work without scopes, and each buffer that dies with its iteration is placed last.
"""

from __future__ import annotations

from itertools import takewhile

from mlir import ir

from enzyme_mlir.analysis.alloca_lifetimes import BRANCHES, home_of, may_leave_block
from enzyme_mlir.ir import buffers, build, llvm, rewrite, walk

SCOPE = "memref.alloca_scope"
_SEQUENTIAL = frozenset({"affine.for", "scf.for", "scf.while"})
_CONTROL_FLOW = BRANCHES | _SEQUENTIAL | {"affine.parallel", "scf.forall", "scf.parallel"}


def dissolve_scope(scope: ir.Operation) -> list[ir.Value]:
    """Move the body of a scope here, and return its results.

    A buffer is freed explicitly if its size has no bound, or if its end would not be found again.
    """
    body, is_structured = walk.body(scope), len(scope.block.region.blocks) == 1
    for op in walk.ops(body):
        if op.name == "memref.alloca" and (
            len(op.operands) or not is_structured or may_leave_block(op)
        ):
            move_to_heap(op)
    if walk.named(scope, "llvm.alloca"):
        restore_stack_after(body)
    return rewrite.move_block(body, [])


def place_allocas(root: ir.Operation) -> None:
    """Hoist each alloca out of its loops, or else move it to the heap, or else give it a scope."""
    for op in walk.named(root, "memref.alloca"):
        loops = _loops_around(op.block)
        if not loops or (home := repeated_home(op)) is None:
            continue
        is_once = _loops_around(home) == loops
        if is_once and not len(op.operands) and all(x.name in _SEQUENTIAL for x in loops):
            op.move_before(loops[-1])
        elif home == op.block and ir.MemRefType(op.result.type).memory_space is None:
            move_to_heap(op)
        else:
            _enclose(home)


def repeated_home(alloca: ir.Operation) -> ir.Block | None:
    """Return the block in a loop at whose end `alloca` should be freed, if there is one."""
    home = home_of(alloca)
    return home if _loops_around(home) and len(home.region.blocks) == 1 else None


def on_heap(allocation: ir.Operation) -> ir.Value:
    """Build a `memref.alloc` of a buffer like that of `allocation`."""
    attributes = walk.attributes(allocation)
    return build.value("memref.alloc", allocation.operands, allocation.result.type, attributes)


def move_to_heap(alloca: ir.Operation) -> ir.Operation:
    """Replace an alloca that dies with its block by a `memref.alloc`, and return that."""
    with build.before(alloca):
        made = on_heap(alloca)
    with build.before(walk.terminator(alloca.block)), alloca.location:
        buffers.free(made)
    rewrite.replace(alloca, [made])
    return made.owner.operation


def restore_stack_after(block: ir.Block) -> None:
    """Have `block` free all that it allocates on the stack."""
    with build.at_start(block):
        saved = build.value("llvm.intr.stacksave", [], llvm.pointer())
    with build.before(walk.terminator(block)):
        build.op("llvm.intr.stackrestore", [saved])


def _loops_around(block: ir.Block) -> list[ir.Operation]:
    """Return the loops between `block` and its function or scope, innermost first."""
    owner = block.owner.operation
    outer = takewhile(lambda op: op.name in _CONTROL_FLOW, (owner, *walk.ancestors(owner)))
    return [op for op in outer if op.name not in BRANCHES]


def _enclose(block: ir.Block) -> None:
    *body, end = walk.ops(block)
    defined = {result for op in body for result in op.results}
    leaving = [x for x in dict.fromkeys([*end.operands, *walk.captured(end)]) if x in defined]
    with build.before(end):
        scope = build.op(SCOPE, results=[value.type for value in leaving], regions=1)
        rewrite.substitute(end, dict(zip(leaving, scope.results, strict=True)))
        with ir.InsertionPoint(build.block(scope)):
            rewrite.move_here(*body)
            build.op(f"{SCOPE}.return", leaving)
