"""Allocating, loading and storing, in buffers and on stacks.

`enzyme.read` and `enzyme.write` are a load and a store of many elements, and share their rules.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice

from mlir import ir

from enzyme_mlir.analysis import behaviour, reductions
from enzyme_mlir.autodiff import registry
from enzyme_mlir.autodiff.algebra import zero_like
from enzyme_mlir.autodiff.batch.batch_mode import Batch
from enzyme_mlir.autodiff.expansions.scf_expansions import parallel_nest
from enzyme_mlir.autodiff.forward import Forward
from enzyme_mlir.autodiff.reverse import tape_remarks
from enzyme_mlir.autodiff.reverse.reverse_mode import Reverse
from enzyme_mlir.errors import error_at
from enzyme_mlir.ir import buffers, build, rewrite, types, walk

_ALLOCATIONS = ("memref.alloc", "memref.alloca")
_LOADS = ("memref.load", "enzyme.read")
_STORES = ("memref.store", "enzyme.write")
_STACKS = ("enzyme.init", "enzyme.push", "enzyme.pop")
_MAX_ADDITION_OPS = 200
"""How far a store may be from its load to count as an addition, so that the time stays linear."""


def _allocate_again(op: ir.Operation, name: str) -> ir.Operation:
    made = build.op(name, list(op.operands), op.results.types, walk.attributes(op))
    if not types.holds_handles(made.result.type):
        buffers.clear(made.result)
    return made


@registry.shadow_allocation(*_ALLOCATIONS)
def _shadow_allocation(op: ir.Operation) -> ir.Value:
    return _allocate_again(op, op.name).result


@Forward.rules(*_ALLOCATIONS)
def _allocation_forward(f: Forward, op: ir.Operation) -> None:
    if not f.mode.handles_only:
        f.set_shadow(op.result, _shadow_allocation(op))
        return
    # This shadow must last until the reverse sweep, so it goes on the heap.
    shadow, mark = _allocate_again(op, "memref.alloc"), ir.UnitAttr.get()
    shadow.attributes[behaviour.SHADOW_MARK] = mark
    f.set_shadow(op.result, shadow.result)
    if op.name == "memref.alloca":
        scope = op.block
        while scope.owner.operation.name in ("scf.if", "scf.while"):
            if any(map(f.has_shadow, scope.owner.results)):
                raise error_at(op, "cannot differentiate a 'memref.alloca' that leaves its region")
            scope = scope.owner.operation.block
        with build.before(walk.terminator(op.block)):
            build.op("memref.dealloc", [shadow.result], attributes={behaviour.SHADOW_MARK: mark})


@Reverse.rules(*_ALLOCATIONS)
def _allocation_reverse(r: Reverse, op: ir.Operation) -> None:
    shadow = r.made_shadow(op.result)
    if shadow is not None and op.name == "memref.alloc":
        buffers.free(shadow)


@Forward.rules("memref.dealloc")
def _dealloc_forward(f: Forward, op: ir.Operation) -> None:
    free = f.repeat(op, [0])
    if f.mode.handles_only:
        free.attributes[behaviour.SHADOW_MARK] = ir.UnitAttr.get()


@Forward.rules(*_LOADS)
def _load_forward(f: Forward, op: ir.Operation) -> None:
    f.repeat(op, [0])


@Forward.rules(*_STORES, "memref.atomic_rmw")
def _store_forward(f: Forward, op: ir.Operation) -> None:
    rewrite.discard(f.repeat(op, [0, 1]), behaviour.UNNEEDED_MARK)


def _require_one_term(a: ir.Value, b: ir.Value) -> None:
    """Integers may carry the bits of a float's adjoint, but cannot add two."""
    if isinstance(a.type, (ir.IntegerType, ir.IndexType)):
        problem = "cannot differentiate floats that are copied as integers and also used elsewhere"
        build.require(build.any_of(build.cmpi("eq", x, 0) for x in (a, b)), problem)


def _accumulate(r: Reverse, buffer: ir.Value, indices: Sequence[ir.Value], term: ir.Value) -> None:
    """Add `term` to the shadow of `buffer`, at `indices` in its trailing dimensions."""
    shadow = r.shadow(buffer)

    def update(leading: list[ir.Value], part: ir.Value) -> list[ir.Value]:
        old = buffers.fetch(shadow, [*leading, *indices], part.type)
        _require_one_term(old, part)
        buffers.write(r.algebra.plus(old, part), shadow, [*leading, *indices])
        return []

    if not r.is_atomic(buffer):
        model = r.lifetimes.dependences.model
        if types.is_tensor(term.type) and model.may_overlap_itself(buffer):
            # Elements that lie in one place must each see what the others have added.
            build.loop_nest(build.dims(term), [], lambda at, _: update(at, buffers.load(term, at)))
        else:
            update([], term)
        return
    element = types.element(term.type)
    if not isinstance(element, ir.FloatType):
        raise error_at(r.function, f"atomic_add cannot add values of type {element}")

    def add(leading: list[ir.Value], _: list[ir.Value]) -> list[ir.Value]:
        part = term if term.type == element else buffers.load(term, leading)
        reductions.SUM.atomically(part, shadow, [*leading, *indices])
        return []

    parallel_nest([(0, extent, 1) for extent in build.dims(term)], [], add)


@Reverse.rules(*_LOADS)
def _load_reverse(r: Reverse, op: ir.Operation) -> None:
    buffer, *indices = op.operands
    _accumulate(r, buffer, indices, r.take_dense(op.result))


@Reverse.rules(*_STORES)
def _store_reverse(r: Reverse, op: ir.Operation) -> None:
    """Read the shadow, then clear it: what was there before the store did not reach the output."""
    stored, buffer, *indices = op.operands
    if (update := reductions.Update.ending_in(op)) is not None and _only_adds(update):
        # The element's adjoint passes through as it is, so a constant term leaves nothing to do.
        if r.is_active(update.step.term):
            seed = buffers.fetch(r.shadow(buffer), indices, stored.type)
            r.add(update.step.term, r.algebra.neg(seed) if update.step.subtracts else seed)
    elif not types.is_handle(stored.type):
        shadow = r.shadow(buffer)
        seed = buffers.fetch(shadow, indices, stored.type)
        buffers.write(zero_like(seed), shadow, indices)
        if not types.is_differentiable(stored.type) and (known := r.take(stored)) is not None:
            _require_one_term(known, seed)
            r.add(stored, known)
        r.add(stored, seed)


def _only_adds(update: reductions.Update) -> bool:
    """Whether this is a sum, with nothing written between its load and its store."""
    for op in islice(walk.following(update.load), _MAX_ADDITION_OPS):
        if op.name not in (*_LOADS, "cf.assert") and not behaviour.is_pure(op):
            return op == update.store and update.step.kind is reductions.SUM
    return False


@Reverse.rules("memref.atomic_rmw")
def _atomic_add_reverse(r: Reverse, op: ir.Operation) -> None:
    added, buffer, *indices = op.operands
    if r.is_active(added):
        r.add(added, buffers.load(r.shadow(buffer), indices))
    if (seed := r.take(op.result)) is not None:
        _accumulate(r, buffer, indices, seed)


@Batch.rules(*_ALLOCATIONS)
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
    storage = buffers.allocate(extents, types.element(type_), op.name, type_)
    storage.owner.attributes[buffers.LANES_MARK] = build.i64(inner + 1)
    view = buffers.transpose(storage, [axis, *range(axis), *range(axis + 1, len(extents))])
    b.replace(op, [buffers.cast(view, b.batched_type(type_))])


@Batch.rules("linalg.fill")
def _batch_fill(b: Batch, op: ir.Operation) -> None:
    if b.has_lanes(op.operands[0]):
        b.lane_by_lane(op)
    else:
        b.retype(op.results)


@Batch.rules(*_LOADS)
def _batch_load(b: Batch, op: ir.Operation) -> None:
    buffer, *indices = op.operands
    if any(map(b.has_lanes, indices)):
        b.lane_by_lane(op)
    elif op.name == "enzyme.read" or types.holds_handles(buffer.type):
        b.retype(op.results)
    else:
        b.replace(op, [buffers.read(buffer, indices)])


@Batch.rules(*_STORES)
def _batch_store(b: Batch, op: ir.Operation) -> None:
    stored, buffer, *indices = op.operands
    if any(map(b.has_lanes, indices)):
        b.lane_by_lane(op)
    elif not types.holds_handles(buffer.type):
        write = buffers.write(b.widen(stored), buffer, indices)
        tape_remarks.mark(write, tape_remarks.take_reason(op))
        b.replace(op, [])


@registry.shadow_allocation("enzyme.init")
def _shadow_stack(op: ir.Operation) -> ir.Value:
    return op.clone().operation.result


@Forward.rules(*_STACKS)
def _stack_forward(f: Forward, op: ir.Operation) -> None:
    f.repeat(op, range(len(op.operands)))


@Reverse.rules(*_STACKS)
def _stack_reverse(r: Reverse, op: ir.Operation) -> None:
    """A push becomes a pop of the adjoint, and a pop becomes a push."""
    if op.name == "enzyme.init" or types.holds_handles(op.operands[0].type):
        return
    shadow = r.shadow(op.operands[0])
    if op.name == "enzyme.push":
        r.add(op.operands[1], buffers.pop(shadow))
    else:
        buffers.push(shadow, r.take_dense(op.result))


@Batch.rules(*_STACKS)
def _batch_stack(b: Batch, op: ir.Operation) -> None:
    b.widen_operands(op, range(len(op.operands)))
    b.retype(op.results)
