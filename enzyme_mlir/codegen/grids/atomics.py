"""Lets the iterations of a loop run at once, by making its reductions in memory atomic.

%old = memref.load %sum[%k]
%new = arith.addf %old, %x          ==>       memref.atomic_rmw addf %x, %sum[%k]
memref.store %new, %sum[%k]
"""

from __future__ import annotations

from collections.abc import Sequence

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.aliasing import Aliasing
from enzyme_mlir.analysis.dependences import Cause, Dependence, Dependences, describe
from enzyme_mlir.analysis.joins import PARALLEL_MARK, adjoint_mark, is_independent
from enzyme_mlir.analysis.reductions import Update
from enzyme_mlir.codegen.parallel.carries import has_atomics
from enzyme_mlir.codegen.parallel.independence import why_no_reduction
from enzyme_mlir.ir import buffers, build, types, walk


def make_concurrent(
    facts: Aliasing, loop: ir.Operation, combined: Sequence[ir.Value]
) -> str | None:
    """Make atomic what a loop without carries needs to be, or return why that would not do.

    Its mark says nothing about the buffers in `combined`. Without a mark, its sums keep their order
    unless their flags say otherwise.
    """
    effects, doubted = facts.effects(loop), set(map(facts.memory, combined))
    if not all(any(loop in walk.ancestors(x) for x in m.allocations) for m in effects.frees):
        return "it frees a buffer that it did not allocate"
    for handle in behaviour.handles(walk.captured(loop)):
        is_container = types.is_stack(handle.type) or types.holds_handles(handle.type)
        if is_container and facts.memory(handle) in effects.writes:
            return "iterations share a stack, or a buffer of buffers"
    mark = loop.attributes.get(PARALLEL_MARK)
    is_adjoint = mark is not None and mark == adjoint_mark()
    written = doubted if mark is not None and is_independent(loop) else effects.writes
    atomic: dict[ir.Operation, Update] = {}
    for dependence in Dependences(facts).carried(loop, written):
        is_trusted = is_adjoint and doubted.isdisjoint(map(facts.memory, dependence.buffers))
        if dependence.cause is Cause.LAYOUT or (is_trusted and _undoes_stores(facts, dependence)):
            continue
        if reason := why_no_reduction(dependence, is_ordered=mark is None):
            return reason
        if not has_atomics(type_ := types.element(dependence.buffers[0].type)):
            return f"{describe(dependence.ops[0])} would need an atomic update of {type_}"
        atomic |= {update.store: update for update in dependence.updates}
    for update in atomic.values():
        _make_atomic(update)
    return None


def _undoes_stores(facts: Aliasing, dependence: Dependence) -> bool:
    """The adjoint of a store reads and clears an element that only one iteration wrote."""
    stores = (op for op in dependence.plain if facts.own_effects(op).writes)
    return bool(dependence.plain) and all(map(_clears, stores))


def _clears(store: ir.Operation) -> bool:
    if store.name not in (*behaviour.STORES, "linalg.fill"):
        return False
    op = walk.definer(store.operands[0])
    while op is not None and op.name in ("tensor.splat", "enzyme.broadcast"):
        op = walk.definer(op.operands[0])
    return op is not None and op.name in ("arith.constant", "complex.constant")


def _make_atomic(update: Update) -> None:
    _, buffer, *indices = update.store.operands

    def combine(leading: list[ir.Value], _: list[ir.Value]) -> list[ir.Value]:
        part = buffers.load(term, leading) if types.is_tensor(term.type) else term
        update.step.kind.atomically(part, buffer, [*leading, *indices])
        return []

    with build.before(update.store):
        term = update.step.signed_term()
        build.loop_nest(build.dims(term), [], combine)
    for op in (update.store, update.step.op, update.load):
        op.erase()
