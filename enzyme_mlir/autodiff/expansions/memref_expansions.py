"""The ops of `memref` and `bufferization`, as the loads, stores and copies that they stand for."""

from __future__ import annotations

from collections.abc import Sequence

from mlir import ir

from enzyme_mlir.analysis import behaviour, reductions
from enzyme_mlir.analysis.alloca_lifetimes import may_leave_block
from enzyme_mlir.analysis.calls import Symbols
from enzyme_mlir.analysis.indices import is_inside
from enzyme_mlir.analysis.joins import PARALLEL_MARK
from enzyme_mlir.autodiff import registry
from enzyme_mlir.autodiff.expansions.scf_expansions import parallel_nest
from enzyme_mlir.autodiff.tidy.allocas import SCOPE, dissolve_scope
from enzyme_mlir.ir import buffers, build, rewrite, types, walk


def copy_elements(source: ir.Value, target: ir.Value, extents: Sequence[build.Extent]) -> None:
    bounds = [(0, extent, 1) for extent in extents]
    parallel_nest(bounds, [], lambda at, _: buffers.store(buffers.load(source, at), target, at))


@registry.replacement("memref.copy")
def _copy(op: ir.Operation) -> list[ir.Value] | None:
    source, target = op.operands
    if not types.is_memref(source.type) or not types.is_memref(target.type):
        return None
    copy_elements(source, target, build.dims(target))
    return []


@registry.replacement("memref.realloc")
def _realloc(op: ir.Operation) -> list[ir.Value]:
    source, *size = op.operands
    extents = build.join_extents(types.shape(op.result.type), size)
    grown = buffers.allocate(extents, types.element(source.type), like=source.type)
    kept = build.arith("minui", build.dim(source, 0), extents[0])
    copy_elements(source, grown, [kept])
    buffers.free(source)
    return [grown]


@registry.expansion("memref.alloca")
def _alloca(_: Symbols, op: ir.Operation) -> bool:
    """A branch is not a scope, so its buffer may outlive it. Then it is allocated before it."""
    branch = op.block.owner.operation
    if branch.name != "scf.if" or not behaviour.handles(branch.results):
        return False
    if any(is_inside(size, branch) for size in op.operands):
        return False
    op.move_before(branch)
    return True


registry.replacement(SCOPE)(dissolve_scope)


@registry.replacement("memref.assume_alignment", "memref.distinct_objects")
def _hint(op: ir.Operation) -> list[ir.Value]:
    """What is promised of a buffer need not hold for its shadow, so forget it."""
    return list(op.operands)


def _run_in_order(op: ir.Operation) -> None:
    for loop in walk.ancestors(op):
        rewrite.discard(loop, PARALLEL_MARK)


@registry.replacement("memref.atomic_rmw")
def _atomic(op: ir.Operation) -> list[ir.Value] | None:
    """The derivative of an update other than a sum depends on the order of the updates."""
    operand, buffer, *indices = op.operands
    if walk.is_used(op.result):
        _run_in_order(op)
    kind = reductions.of_atomic(op)
    if kind is reductions.SUM or not types.is_differentiable(operand.type):
        return None
    _run_in_order(op)
    old = buffers.load(buffer, indices)
    new = operand if kind is None else kind.apply(old, operand)
    buffers.write(new, buffer, indices)
    return [old]


@registry.replacement("memref.generic_atomic_rmw")
def _generic_atomic(op: ir.Operation) -> list[ir.Value]:
    buffer, *indices = op.operands
    _run_in_order(op)
    old = buffers.load(buffer, indices)
    (new,) = rewrite.move_block(walk.body(op), [old])
    buffers.write(new, buffer, indices)
    return [old]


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
    source = buffers.cast(source, types.with_shape(source.type, types.shape(target.type)))
    if types.is_memref(target.type):
        buffers.write(source, target)
    return [source][: len(op.results)]


@registry.replacement("bufferization.alloc_tensor")
def _alloc_tensor(op: ir.Operation) -> list[ir.Value]:
    sizes, copy, _hint = walk.segments(op)
    return copy or [build.value("tensor.empty", sizes, op.result.type)]


@registry.replacement("bufferization.dealloc_tensor")
def _dealloc_tensor(_: ir.Operation) -> list[ir.Value]:
    return []


@registry.replacement("bufferization.dealloc")
def _dealloc(op: ir.Operation) -> list[ir.Value]:
    """Free each owned buffer once, unless it is retained. Return which retained ones are owned."""
    given, conditions, retained = walk.segments(op)

    def address(buffer: ir.Value) -> ir.Value:
        return build.value("memref.extract_aligned_pointer_as_index", [buffer], types.index())

    def is_among(wanted: ir.Value, candidates: Sequence[tuple[ir.Value, ir.Value]]) -> ir.Value:
        tests = ((build.cmpi("eq", wanted, other), counts) for other, counts in candidates)
        return build.any_of(map(build.all_of, tests))

    owned = list(zip(map(address, given), conditions, strict=True))
    kept = [(address(buffer), build.truth(True)) for buffer in retained]
    for position, (buffer, (start, condition)) in enumerate(zip(given, owned, strict=True)):
        is_due = build.select(
            is_among(start, kept + owned[:position]), build.truth(False), condition
        )
        rewrite.make_conditional(build.op("memref.dealloc", [buffer]), is_due, True, list)
    return [is_among(start, owned) for start, _ in kept]
