"""Allocating, loading and storing.

`enzyme.read` and `enzyme.write` are a load and a store of many cells, and share their rules.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.indices import Cell
from enzyme_mlir.errors import error_at
from enzyme_mlir.ir import buffers, build, rewrite, types, walk
from enzyme_mlir.rules.scf_expansions import parallel_nest
from enzyme_mlir.transforms import registry
from enzyme_mlir.transforms.algebra import zero_like
from enzyme_mlir.transforms.batch.mode import Batch
from enzyme_mlir.transforms.forward import Forward
from enzyme_mlir.transforms.reverse.mode import Reverse

_ALLOCATIONS = ("memref.alloc", "memref.alloca")
_LOADS = ("memref.load", "enzyme.read")
_STORES = ("memref.store", "enzyme.write")
_MAX_BLOCK_OPS = 200
"""Increments are sought only this far into a block, so that the time stays linear."""


def _allocate_again(op: ir.Operation, name: str) -> ir.Operation:
    made = build.op(name, list(op.operands), op.results.types, walk.attributes(op))
    if not types.holds_handles(made.result.type):
        buffers.clear(made.result)
    return made


@registry.shadow_allocation(*_ALLOCATIONS)
def _shadow_allocation(op: ir.Operation) -> ir.Value:
    return _allocate_again(op, op.name).result


@registry.forward(*_ALLOCATIONS)
def _allocation_forward(f: Forward, op: ir.Operation) -> None:
    if not f.mode.handles_only:
        f.set_shadow(op.result, _shadow_allocation(op))
        return
    # This shadow must last until the reverse sweep, so it goes on the heap.
    shadow, mark = _allocate_again(op, "memref.alloc"), {behaviour.SHADOW_MARK: ir.UnitAttr.get()}
    shadow.attributes[behaviour.SHADOW_MARK] = ir.UnitAttr.get()
    f.set_shadow(op.result, shadow.result)
    if op.name == "memref.alloca":
        scope = op.block
        while scope.owner.operation.name in ("scf.if", "scf.while"):
            if any(map(f.has_shadow, scope.owner.results)):
                raise error_at(op, "cannot differentiate a 'memref.alloca' that leaves its region")
            scope = scope.owner.operation.block
        with build.before(walk.terminator(op.block)):
            build.op("memref.dealloc", [shadow.result], attributes=mark)


@registry.reverse(*_ALLOCATIONS)
def _allocation_reverse(r: Reverse, op: ir.Operation) -> None:
    shadow = r.made_shadow(op.result)
    if shadow is not None and op.name == "memref.alloc":
        buffers.free(shadow)


@registry.forward("memref.dealloc")
def _dealloc_forward(f: Forward, op: ir.Operation) -> None:
    free = f.repeat(op, [0])
    if f.mode.handles_only:
        free.attributes[behaviour.SHADOW_MARK] = ir.UnitAttr.get()


@registry.reverse("memref.dealloc")
def _dealloc_reverse(r: Reverse, op: ir.Operation) -> None:
    """A shadow is freed where the reverse sweep passes its allocation."""


@registry.forward(*_LOADS)
def _load_forward(f: Forward, op: ir.Operation) -> None:
    f.repeat(op, [0])


@registry.forward(*_STORES, "memref.atomic_rmw")
def _store_forward(f: Forward, op: ir.Operation) -> None:
    rewrite.discard(f.repeat(op, [0, 1]), behaviour.UNNEEDED_MARK)


def _fetch(buffer: ir.Value, indices: Sequence[ir.Value], like: ir.Value) -> ir.Value:
    return (buffers.read if types.is_tensor(like.type) else buffers.load)(buffer, indices)


def accumulate(r: Reverse, buffer: ir.Value, indices: Sequence[ir.Value], term: ir.Value) -> None:
    """Add `term` to the shadow of `buffer`, at `indices` in its trailing dimensions."""
    shadow = r.shadow(buffer)
    if not r.is_atomic(buffer):
        buffers.write(r.algebra.plus(_fetch(shadow, indices, term), term), shadow, indices)
        return
    cell = types.cell(term.type)
    if not isinstance(cell, ir.FloatType):
        raise error_at(r.function, f"atomic_add cannot add values of type {cell}")

    def add(leading: list[ir.Value], _: list[ir.Value]) -> list[ir.Value]:
        part = term if term.type == cell else build.value("tensor.extract", [term, *leading], cell)
        addf = {"kind": build.i64(0)}
        build.op("memref.atomic_rmw", [part, shadow, *leading, *indices], [cell], addf)
        return []

    parallel_nest([(0, extent, 1) for extent in build.dims(term)], [], add)


@registry.reverse(*_LOADS)
def _load_reverse(r: Reverse, op: ir.Operation) -> None:
    buffer, *indices = op.operands
    accumulate(r, buffer, indices, r.take_dense(op.result))


@registry.reverse(*_STORES)
def _store_reverse(r: Reverse, op: ir.Operation) -> None:
    """Read the shadow, then clear it: what was there before the store did not reach the output."""
    stored, buffer, *indices = op.operands
    if (term := _increment(op)) is not None:
        # The cell's adjoint passes through as it is, so a constant term leaves nothing to do.
        if r.is_active(term):
            seed = _fetch(r.shadow(buffer), indices, stored)
            r.add(term, r.algebra.neg(seed) if stored.owner.name == "arith.subf" else seed)
    elif not types.is_handle(stored.type):
        shadow = r.shadow(buffer)
        seed = _fetch(shadow, indices, stored)
        buffers.write(zero_like(seed), shadow, indices)
        r.add(stored, seed)


def _increment(store: ir.Operation) -> ir.Value | None:
    """Return `term`, if `store` ends a `cell += term` or `cell -= term` with no write inside."""
    total = walk.definer(store.operands[0])
    if total is None or total.name not in ("arith.addf", "arith.subf"):
        return None
    old, term = total.operands
    load = walk.definer(old)
    if load is None or load.block != store.block or Cell.of(load) != Cell.of(store):
        return None
    ops = [x.operation for x in islice(store.block.operations, _MAX_BLOCK_OPS)]
    if store not in ops:
        return None
    between = ops[ops.index(load) : ops.index(store)]
    return term if all(x.name in _LOADS or behaviour.is_pure(x) for x in between) else None


@registry.reverse("memref.atomic_rmw")
def _atomic_add_reverse(r: Reverse, op: ir.Operation) -> None:
    added, buffer, *indices = op.operands
    if r.is_active(added):
        r.add(added, buffers.load(r.shadow(buffer), indices))
    if (seed := r.take(op.result)) is not None:
        accumulate(r, buffer, indices, seed)


@registry.batch(*_ALLOCATIONS)
def _batch_allocation(b: Batch, op: ir.Operation) -> None:
    """Put the lanes innermost in memory, but outside any that are there already."""
    type_ = op.result.type
    if types.holds_handles(type_):
        b.retype(op.results)
        return
    extents = build.join_extents(types.shape(type_), walk.segments(op)[0])
    mark = op.attributes.get(buffers.LANES_MARK)
    inner = 0 if mark is None else ir.IntegerAttr(mark).value
    axis = len(extents) - inner
    extents.insert(axis, b.size)
    storage = buffers.allocate(extents, types.cell(type_), op.name, type_)
    storage.owner.attributes[buffers.LANES_MARK] = build.i64(inner + 1)
    view = buffers.transpose(storage, [axis, *range(axis), *range(axis + 1, len(extents))])
    b.replace(op, [buffers.cast(view, b.batched_type(type_))])


@registry.batch("memref.dealloc")
def _batch_dealloc(b: Batch, op: ir.Operation) -> None:
    """The lanes of a buffer are one allocation."""


@registry.batch("linalg.fill")
def _batch_fill(b: Batch, op: ir.Operation) -> None:
    if b.has_lanes(op.operands[0]):
        b.lane_by_lane(op)
    else:
        b.retype(op.results)


@registry.batch(*_LOADS)
def _batch_load(b: Batch, op: ir.Operation) -> None:
    buffer, *indices = op.operands
    if any(map(b.has_lanes, indices)):
        b.lane_by_lane(op)
    elif op.name == "enzyme.read" or types.holds_handles(buffer.type):
        b.retype(op.results)
    else:
        b.replace(op, [buffers.read(buffer, indices)])


@registry.batch(*_STORES)
def _batch_store(b: Batch, op: ir.Operation) -> None:
    stored, buffer, *indices = op.operands
    if any(map(b.has_lanes, indices)):
        b.lane_by_lane(op)
    elif not types.holds_handles(buffer.type):
        buffers.write(b.widen(stored), buffer, indices)
        b.replace(op, [])
