"""The ops of `memref` that are several loads and stores, or several views, in terms of those."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.calls import Symbols
from enzyme_mlir.analysis.indices import is_inside
from enzyme_mlir.analysis.joins import PARALLEL_MARK
from enzyme_mlir.autodiff import registry
from enzyme_mlir.autodiff.expansions.scf_expansions import parallel_nest
from enzyme_mlir.autodiff.tidy.allocas import SCOPE, dissolve_scope
from enzyme_mlir.ir import buffers, build, rewrite, types, walk


def _store_everywhere(
    buffer: ir.Value, extents: Sequence[build.Extent], element: Callable[[list[ir.Value]], ir.Value]
) -> None:
    def body(indices: list[ir.Value], _: list[ir.Value]) -> list[ir.Value]:
        build.op("memref.store", [element(indices), buffer, *indices])
        return []

    parallel_nest([(0, extent, 1) for extent in extents], [], body)


@registry.expansion("memref.copy")
def _copy(_: Symbols, op: ir.Operation) -> bool:
    source, target = op.operands
    if not types.is_memref(source.type) or not types.is_memref(target.type):
        return False
    _store_everywhere(target, build.dims(target), lambda at: buffers.load(source, at))
    op.erase()
    return True


@registry.expansion("memref.realloc")
def _realloc(_: Symbols, op: ir.Operation) -> bool:
    source, *size = op.operands
    extents = build.join_extents(types.shape(op.result.type), size)
    grown = buffers.allocate(extents, types.element(source.type), like=source.type)
    kept = build.arith("minui", build.dim(source, 0), extents[0])
    _store_everywhere(grown, [kept], lambda at: buffers.load(source, at))
    buffers.free(source)
    rewrite.replace(op, [grown])
    return True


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


@registry.expansion("memref.assume_alignment", "memref.distinct_objects")
def _hint(_: Symbols, op: ir.Operation) -> bool:
    """What is promised of a buffer need not hold for its shadow, so forget it."""
    rewrite.replace(op, list(op.operands))
    return True


def atomic_kind(op: ir.Operation) -> str:
    from mlir.dialects.arith import AtomicRMWKind

    return str(AtomicRMWKind(ir.IntegerAttr(op.attributes["kind"]).value))


def _run_in_order(op: ir.Operation) -> None:
    for loop in walk.ancestors(op):
        rewrite.discard(loop, PARALLEL_MARK)


@registry.expansion("memref.atomic_rmw")
def _atomic(_: Symbols, op: ir.Operation) -> bool:
    """The derivative of an update other than a sum depends on the order of the updates."""
    operand, buffer, *indices = op.operands
    if walk.is_used(op.result):
        _run_in_order(op)
    kind = atomic_kind(op)
    if kind == "addf" or not types.is_differentiable(operand.type):
        return False
    _run_in_order(op)
    old = buffers.load(buffer, indices)
    new = operand if kind == "assign" else build.value(f"arith.{kind}", [old, operand])
    buffers.write(new, buffer, indices)
    rewrite.replace(op, [old])
    return True


@registry.expansion("memref.generic_atomic_rmw")
def _generic_atomic(_: Symbols, op: ir.Operation) -> bool:
    buffer, *indices = op.operands
    _run_in_order(op)
    old = buffers.load(buffer, indices)
    (new,) = rewrite.move_block(walk.body(op), [old])
    buffers.write(new, buffer, indices)
    rewrite.replace(op, [old])
    return True
