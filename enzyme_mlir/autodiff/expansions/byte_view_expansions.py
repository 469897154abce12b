"""Gives the `memref.view`s of a local buffer of bytes an allocation of their own element type.

A shadow of bytes can have neither lanes nor wider elements, and one of numbers can have both.
"""

from __future__ import annotations

from collections.abc import Sequence

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.byte_views import VIEW, element_size, may_overlap, span
from enzyme_mlir.analysis.calls import Symbols
from enzyme_mlir.autodiff import registry
from enzyme_mlir.ir import buffers, build, rewrite, types, walk
from enzyme_mlir.ir.build import Extent

_FREE = "memref.dealloc"
_ANY_OFFSET = frozenset({*behaviour.LOADS, *behaviour.STORES, "memref.copy", "memref.dim"})


@registry.expansion(VIEW)
def _view(_: Symbols, op: ir.Operation) -> bool:
    if not walk.is_used(op.result):
        op.erase()
        return True
    storage = op.operands[0]
    source, users = walk.definer(storage), walk.users(storage)
    if source is None or source.name not in ("memref.alloc", "memref.alloca"):
        return False
    if any(user.name not in (VIEW, _FREE) for user in users):
        return False
    views = [user for user in users if user.name == VIEW and walk.is_used(user.result)]
    if len(views) > 1 and any(x.name == _FREE for view in views for x in walk.users(view.result)):
        return False
    if any(may_overlap(op, view) for view in views if view != op):
        return _share(source, op, views)
    if types.is_dynamic(op.result.type):
        frees = (user for user in users if user.name == _FREE)
        if source.block != op.block or not all(_follows(free, op) for free in frees):
            return _share(source, op, views)
        typed = _allocate(source, op, _extents(op))
    else:
        with build.after(source):
            typed = _allocate(source, op, _extents(op))
    rewrite.replace(op, [typed])
    return True


def _share(source: ir.Operation, op: ir.Operation, views: Sequence[ir.Operation]) -> bool:
    """Make parts of one buffer of the views with the element type of `op`, if that is safe."""
    element = types.element(op.result.type)
    alike = [view for view in views if types.element(view.result.type) == element]
    if any(may_overlap(a, b) for a in alike for b in views if b not in alike):
        return False
    size = element_size(op)
    if size is None or any(span(view)[0] % size or not _takes_offset(view) for view in alike):
        return False
    with build.after(source):
        length = build.dim(source.result, 0)
        count = length // size if isinstance(length, int) else build.arith("divui", length, size)
        typed = _allocate(source, op, [count])
    # Each view stays, unused, until its own turn comes.
    for view in alike:
        with build.before(view):
            view.result.replace_all_uses_with(_part(typed, view, size))
    return True


def _allocate(source: ir.Operation, view: ir.Operation, extents: Sequence[Extent]) -> ir.Value:
    """Allocate elements like those of `view`, and free them wherever `source` is."""
    typed = buffers.allocate(
        extents, types.element(view.result.type), source.name, source.result.type
    )
    for user in walk.users(source.result):
        if user.name == _FREE:
            with build.before(user):
                buffers.free(typed)
    return typed


def _part(typed: ir.Value, view: ir.Operation, size: int) -> ir.Value:
    """Build the elements of `typed` that stand for `view`."""
    shift, extents, shape = view.operands[1], _extents(view), types.shape(view.result.type)
    is_aligned = build.cmpi("eq", build.arith("remui", shift, size), 0)
    build.require(is_aligned, "a 'memref.view' is not aligned for its elements")
    strides = [build.product(extents[axis + 1 :]) for axis in range(len(shape))]
    layout = types.Layout(build.split_extents(strides)[0], types.DYNAMIC)
    type_ = types.memref(shape, types.element(typed.type), layout, typed.type)
    part = buffers.Slice([build.arith("divui", shift, size)], extents, strides)
    return part.apply("memref.reinterpret_cast", [typed], type_)


def _extents(view: ir.Operation) -> list[Extent]:
    return build.join_extents(types.shape(view.result.type), list(view.operands)[2:])


def _follows(later: ir.Operation, op: ir.Operation) -> bool:
    return later.block == op.block and op.is_before_in_block(later)


def _takes_offset(view: ir.Operation) -> bool:
    """Whether every user of `view` stays valid if its type gets an offset."""
    return all(
        (user.name in _ANY_OFFSET or behaviour.dialect(user.name) in ("linalg", "vector"))
        and not behaviour.handles(user.results)
        and not (user.name in behaviour.STORES and user.operands[0] == view.result)
        for user in walk.users(view.result)
    )
