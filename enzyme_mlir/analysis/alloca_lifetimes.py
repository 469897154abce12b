"""How long the buffer of a `memref.alloca` must live."""

from __future__ import annotations

from collections.abc import Iterator

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.calls import post_order
from enzyme_mlir.analysis.indices import is_inside
from enzyme_mlir.ir import types, walk

BRANCHES = frozenset({"affine.if", "scf.execute_region", "scf.if", "scf.index_switch"})
_TRANSPARENT = BRANCHES | {"scf.while"}
"""The ops whose end frees nothing. Any other is taken for an `AutomaticAllocationScope`."""
_TERMINATORS = ("affine.yield", "scf.condition", "scf.yield")


def home_of(alloca: ir.Operation) -> ir.Block:
    """Return the innermost block around `alloca` at whose end its buffer is dead."""
    block = alloca.block
    while block.owner.operation.name in _TRANSPARENT and _may_leave(alloca, block):
        block = block.owner.operation.block
    return block


def may_leave_block(allocation: ir.Operation) -> bool:
    """Whether a terminator or a store may take the result of `allocation` out of its block."""
    return _may_leave(allocation, allocation.block)


def _may_leave(allocation: ir.Operation, block: ir.Block) -> bool:
    reached, owner = post_order([allocation.result], _passed_to), block.owner.operation
    outside = [*walk.terminator(block).operands, *block.arguments]
    return any(x in outside or not is_inside(x, owner) for x in reached)


def _passed_to(handle: ir.Value) -> Iterator[ir.Value]:
    """Yield the handles that may come to refer to the buffer of `handle`, or to hold it."""
    if types.holds_handles(handle.type) and (source := walk.definer(handle)) is not None:
        yield from behaviour.handles(source.operands)
    for user in walk.users(handle):
        op = user.block.owner.operation if user.name in _TERMINATORS else user
        yield from behaviour.handles(walk.defined(op))
        yield from (x for x in user.operands if types.holds_handles(x.type))
