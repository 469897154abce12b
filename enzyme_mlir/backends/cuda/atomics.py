"""Whether the iterations of a loop may run at once, given that sums into shared elements become
atomic.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.additions import is_relaxed
from enzyme_mlir.analysis.aliasing import Aliasing, Memory
from enzyme_mlir.analysis.indices import Element, Sum, is_inside, is_invariant
from enzyme_mlir.analysis.joins import PARALLEL_MARK
from enzyme_mlir.autodiff.tidy.parallel import adjoint_mark, is_independent
from enzyme_mlir.backends.cuda import combiners
from enzyme_mlir.backends.cuda.combiners import Combiner
from enzyme_mlir.ir import buffers, build, types, walk


class _Update(NamedTuple):
    """`element = element op term`, as three ops."""

    load: ir.Operation
    combine: ir.Operation
    store: ir.Operation
    combiner: Combiner


def make_concurrent(facts: Aliasing, loop: ir.Operation, combined: Sequence[ir.Value]) -> bool:
    """Make atomic what a loop without carries needs to be. If that can't do, return False.

    Its mark says nothing about the buffers in `combined`. Without a mark, its sums keep their order
    unless their flags say otherwise.
    """
    effects, doubted = facts.effects(loop), set(map(facts.memory, combined))
    own = {
        memory
        for memory in effects.frees
        for op in memory.allocations
        if is_inside(op.results[0], loop)
    }
    if effects.opaque or effects.frees - own:
        return False
    mark = loop.attributes.get(PARALLEL_MARK)
    accesses = {op: facts.own_effects(op) for op in walk.nested(loop)}
    atomic: list[_Update] = []
    given = behaviour.handles(walk.captured(loop))
    containers = [x for x in given if types.is_stack(x.type) or types.holds_handles(x.type)]
    for memory in effects.writes:
        if memory in map(facts.memory, containers):
            return False
        if mark is not None and is_independent(loop) and memory not in doubted:
            continue
        ops = [op for op, x in accesses.items() if any(map(memory.may_alias, x.reads | x.writes))]
        if set.intersection(*(_private_axes(facts, op, memory, loop) for op in ops)):
            continue
        stores = [op for op in ops if accesses[op].writes]
        updates = [update for op in stores if (update := _update(op, stores))]
        others = set(ops) - {op for update in updates for op in (update.load, update.store)}
        if mark is not None and mark == adjoint_mark() and memory not in doubted:
            # The adjoint of a store reads and clears an element that only one iteration wrote.
            others = {op for op in others if op in stores and not _clears(op)}
        kinds = {update.combiner for update in updates} | set(map(combiners.of_atomic, others))
        if None in kinds or len(kinds) > 1:
            return False
        if mark is None and any(_rounds(update.combine) for update in updates):
            return False
        atomic += updates
    for update in dict.fromkeys(atomic):
        _make_atomic(update)
    return True


def _rounds(op: ir.Operation) -> bool:
    """Whether the order of such ops changes a result that their author has not left open."""
    return op.name in ("arith.addf", "arith.subf", "arith.mulf") and not is_relaxed(op)


def _identity(value: ir.Value) -> Hashable:
    """Return what is equal for two views that are computed alike."""
    op = walk.definer(value)
    if op is None or op.name not in (*behaviour.STRIDED_VIEWS, "memref.dim", "arith.constant"):
        return value
    attributes = tuple(x for name, x in op.attributes.items() if not name.startswith("enzyme."))
    return op.name, value.type, attributes, tuple(map(_identity, op.operands))


def _private_axes(
    facts: Aliasing, op: ir.Operation, memory: Memory, loop: ir.Operation
) -> set[Hashable]:
    """Return each buffer, axis and index by which this access stays apart from other iterations."""
    found = []
    for buffer in behaviour.handles(op.operands):
        if memory.may_alias(facts.memory(buffer)):
            element = Element.of(op)
            axes: set[Hashable] = set(element.private_axes(loop)) if element else set()
            while (view := walk.definer(buffer)) and view.name in behaviour.STRIDED_VIEWS:
                if view.name == "arith.select":
                    break
                buffer = view.operands[0]
                if view.name == "memref.subview" and is_invariant(buffer, loop):
                    part = buffers.Slice.of(view)
                    for axis, (offset, size) in enumerate(
                        zip(part.offsets, part.sizes, strict=True)
                    ):
                        is_one = isinstance(size, int) and size == 1
                        if is_one and not isinstance(offset, int) and Sum.of(offset).slope(loop):
                            axes.add((buffer, len(part.sizes) - 1 - axis, Sum.of(offset)))
            found.append(axes)
    return set.intersection(*found) if found else set()


def _update(store: ir.Operation, stores: Sequence[ir.Operation]) -> _Update | None:
    element = Element.of(store)
    combine = walk.definer(store.operands[0]) if element else None
    if element is None or combine is None or walk.users(store.operands[0]) != [store]:
        return None
    for old in combine.operands:
        load, combiner = walk.definer(old), combiners.of_update(combine, old)
        source = Element.of(load) if load else None
        if load is None or source is None or combiner is None or load.block != store.block:
            continue
        places = [[*map(_identity, (x.buffer, *x.indices))] for x in (source, element)]
        holders = (x for other in stores for x in (other, *walk.ancestors(other)) if x.parent)
        is_stale = any(
            x.block == store.block and load.is_before_in_block(x) and x.is_before_in_block(store)
            for x in holders
        )
        if places[0] == places[1] and walk.users(old) == [combine] and not is_stale:
            return _Update(load, combine, store, combiner)
    return None


def _clears(store: ir.Operation) -> bool:
    if store.name not in (*behaviour.STORES, "linalg.fill"):
        return False
    op = walk.definer(store.operands[0])
    while op is not None and op.name in ("tensor.splat", "enzyme.broadcast"):
        op = walk.definer(op.operands[0])
    return op is not None and op.name in ("arith.constant", "complex.constant")


def _make_atomic(update: _Update) -> None:
    _, buffer, *indices = update.store.operands

    def each(term: ir.Value, leading: list[ir.Value]) -> list[ir.Value]:
        extents = build.dims(term)
        if len(leading) == len(extents):
            if types.is_tensor(term.type):
                term = build.value("tensor.extract", [term, *leading], types.element(term.type))
            update.combiner.atomically(term, buffer, [*leading, *indices])
        else:
            build.for_loop(0, extents[len(leading)], [], lambda i, _: each(term, [*leading, i]))
        return []

    with build.before(update.store):
        each(combiners.term_of(update.combine, update.load.result), [])
    for op in (update.store, update.combine, update.load):
        op.erase()
