"""The ops of `memref` that are several loads and stores, or several views, in terms of those."""

from __future__ import annotations

from collections.abc import Sequence

from mlir import ir

from enzyme_mlir.analysis import behaviour, reductions
from enzyme_mlir.analysis.calls import Symbols
from enzyme_mlir.analysis.indices import is_inside
from enzyme_mlir.analysis.joins import PARALLEL_MARK
from enzyme_mlir.autodiff import registry
from enzyme_mlir.autodiff.expansions.scf_expansions import parallel_nest
from enzyme_mlir.autodiff.tidy.allocas import SCOPE, dissolve_scope
from enzyme_mlir.ir import buffers, build, rewrite, types, walk


def _copy_elements(source: ir.Value, target: ir.Value, extents: Sequence[build.Extent]) -> None:
    bounds = [(0, extent, 1) for extent in extents]
    parallel_nest(bounds, [], lambda at, _: buffers.store(buffers.load(source, at), target, at))


@registry.replacement("memref.copy")
def _copy(op: ir.Operation) -> list[ir.Value] | None:
    source, target = op.operands
    if not types.is_memref(source.type) or not types.is_memref(target.type):
        return None
    _copy_elements(source, target, build.dims(target))
    return []


@registry.replacement("memref.realloc")
def _realloc(op: ir.Operation) -> list[ir.Value]:
    source, *size = op.operands
    extents = build.join_extents(types.shape(op.result.type), size)
    grown = buffers.allocate(extents, types.element(source.type), like=source.type)
    kept = build.arith("minui", build.dim(source, 0), extents[0])
    _copy_elements(source, grown, [kept])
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
