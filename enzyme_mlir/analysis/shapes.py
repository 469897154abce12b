"""Where a tensor or a buffer gets its extents from."""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.analysis import behaviour, joins
from enzyme_mlir.ir import buffers, build, types, walk
from enzyme_mlir.ir.buffers import Slice

_LIKE_OPERAND = {
    **dict.fromkeys(("memref.cast", "memref.memory_space_cast", "memref.assume_alignment"), 0),
    **dict.fromkeys(("bufferization.clone", "bufferization.to_buffer", "tensor.bitcast"), 0),
    **dict.fromkeys(("bufferization.to_tensor", "enzyme.ignore_derivatives", "tensor.cast"), 0),
    **dict.fromkeys(("tensor.insert", "tensor.insert_slice", "tensor.scatter"), 1),
    "vector.transfer_write": 1,
}
_SIZED = ("memref.alloc", "memref.alloca", "tensor.empty", "tensor.generate", "tensor.splat")
SLICES = ("memref.subview", "tensor.extract_slice")


def is_joined(shaped: ir.Value) -> bool:
    """Whether control flow passes `shaped` on."""
    return (walk.definer(shaped) or walk.block_of(shaped).owner).name in joins.STRUCTURED


def same_shape_as(shaped: ir.Value) -> list[ir.Value]:
    """Return values such that `shaped` always has the shape of one of them, if there are any."""
    op = walk.definer(shaped)
    owner = op or walk.block_of(shaped).owner.operation
    if owner.name in joins.STRUCTURED:
        join = next(join for join in joins.joins(owner) if shaped in join.targets)
        return [use.value for use in join.sources]
    if owner.name == "scf.forall" or (op is not None and op.name.startswith("linalg.")):
        # Their last operands are the destinations of their results.
        made = list(owner.results if op else walk.block_of(shaped).arguments)
        return [list(owner.operands)[made.index(shaped) - len(made)]]
    if op is None:
        return []
    if op.name == "arith.select":
        return list(op.operands)[1:]
    if op.name in _LIKE_OPERAND or behaviour.is_arithmetic(op.name):
        position = _LIKE_OPERAND.get(op.name, 0)
        return list(op.operands)[position : position + 1]
    return []


def given_extent(shaped: ir.Value, axis: int) -> build.Extent | tuple[ir.Value, int] | None:
    """Return the operand that is this dynamic extent, or the operand and axis that have it."""
    op = walk.definer(shaped)
    if op is None or types.is_unranked(shaped.type):
        return None
    static = types.shape(shaped.type)
    position = static[:axis].count(types.DYNAMIC)
    if op.name in _SIZED:
        return op.operands[position + (op.name == "tensor.splat")]
    if op.name in SLICES:
        return [x for x in Slice.of(op).sizes if not isinstance(x, int)][position]
    if op.name == "memref.reinterpret_cast":
        return Slice.of(op).sizes[axis]
    if op.name == "memref.transpose":
        return op.operands[0], buffers.permutation_of(op)[axis]
    return None
