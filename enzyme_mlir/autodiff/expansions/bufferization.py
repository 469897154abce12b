"""The ops of `bufferization`, as the copies between tensors and buffers that they stand for."""

from __future__ import annotations

from collections.abc import Sequence

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.alloca_lifetimes import may_leave_block
from enzyme_mlir.autodiff import registry
from enzyme_mlir.ir import buffers, build, rewrite, types, walk


def _is_ranked(op: ir.Operation) -> bool:
    return not any(types.is_unranked(value.type) for value in [*op.operands, *op.results])


def _is_freed(buffer: ir.Value) -> bool:
    users = walk.users(buffer)
    views = (user.result for user in users if user.name in behaviour.VIEWS)
    return any(user.name == "memref.dealloc" for user in users) or any(map(_is_freed, views))


@registry.replacement("bufferization.to_tensor")
def _to_tensor(op: ir.Operation) -> list[ir.Value] | None:
    if not _is_ranked(op):
        return None
    return [buffers.cast(buffers.read(op.operands[0]), op.result.type)]


@registry.replacement("bufferization.to_buffer", "bufferization.clone")
def _to_buffer(op: ir.Operation) -> list[ir.Value] | None:
    """The owner of a clone frees it. The buffer of a tensor has no owner but its block."""
    source, type_ = op.operands[0], op.result.type
    if not _is_ranked(op) or not types.admits_row_major(type_):
        return None
    buffer = buffers.allocate(build.dims(source), types.element(type_), like=type_)
    if types.is_tensor(source.type):
        buffers.write(source, buffer)
        if not may_leave_block(op) and not _is_freed(op.result):
            with build.before(walk.terminator(op.block)):
                buffers.free(buffer)
    else:
        build.op("memref.copy", [source, buffer])
    return [buffers.cast(buffer, type_)]


@registry.replacement("bufferization.materialize_in_destination")
def _materialize(op: ir.Operation) -> list[ir.Value] | None:
    if not _is_ranked(op):
        return None
    source, target = op.operands
    source = buffers.cast(
        source, types.tensor(types.shape(target.type), types.element(target.type))
    )
    if types.is_memref(target.type):
        buffers.write(source, target)
    return [source][: len(op.results)]


@registry.replacement("bufferization.alloc_tensor")
def _alloc_tensor(op: ir.Operation) -> list[ir.Value]:
    sizes, copy, _hint = walk.segments(op)
    return copy or [build.value("tensor.empty", sizes, op.result.type)]


@registry.replacement("bufferization.dealloc_tensor")
def _dealloc_tensor(op: ir.Operation) -> list[ir.Value]:
    return []


@registry.replacement("bufferization.dealloc")
def _dealloc(op: ir.Operation) -> list[ir.Value]:
    """Free each owned buffer once, unless it is retained. Return which retained ones are owned."""
    given, conditions, retained = walk.segments(op)
    false = build.constant(0, types.integer(1))

    def address(buffer: ir.Value) -> ir.Value:
        return build.value("memref.extract_aligned_pointer_as_index", [buffer], types.index())

    def is_among(wanted: ir.Value, candidates: Sequence[tuple[ir.Value, ir.Value]]) -> ir.Value:
        found = false
        for other, counts in candidates:
            same = build.cmpi("eq", wanted, other)
            found = build.arith("ori", found, build.arith("andi", same, counts))
        return found

    owned = list(zip(map(address, given), conditions, strict=True))
    kept = [(address(buffer), build.constant(1, false.type)) for buffer in retained]
    for position, (buffer, (start, condition)) in enumerate(zip(given, owned, strict=True)):
        is_due = build.select(is_among(start, [*kept, *owned[:position]]), false, condition)
        rewrite.make_conditional(build.op("memref.dealloc", [buffer]), is_due, True, list)
    return [is_among(start, owned) for start, _ in kept]
