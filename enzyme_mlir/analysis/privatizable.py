"""Finds the buffers that a loop can privatize: no iteration sees what another left in them."""

from __future__ import annotations

from bisect import bisect, bisect_left
from collections.abc import Iterator
from typing import NamedTuple

from mlir import ir

from enzyme_mlir.analysis.aliasing import Aliasing, Memory
from enzyme_mlir.analysis.dependences import Dependences, presburger
from enzyme_mlir.analysis.dependences.model import Access, Scope, never_equal
from enzyme_mlir.analysis.dependences.presburger import Execution
from enzyme_mlir.analysis.indices import is_inside
from enzyme_mlir.ir import types, walk

_WHOLE = "whole"
_USE_COST, _COVER_COST = 4, 10
_EARLY_TRIES = (1, 4)
"""The nearest writes mostly suffice, so isl is asked when there are this many."""


def scratch_of(aliasing: Aliasing, loop: ir.Operation) -> list[ir.Operation]:
    """Return the allocations outside `loop` that each of its iterations could make for itself."""
    written = [x for x in aliasing.effects(loop).writes if _is_plain(x, loop)]
    written.sort(key=lambda memory: aliasing.position(memory.allocations[0]))
    facts = Dependences(aliasing)
    return [x.allocations[0] for x in written if _is_privatizable(facts, x, loop)]


def _is_plain(memory: Memory, loop: ir.Operation) -> bool:
    """Whether this is one buffer of the function's own, which `loop` knows by one name."""
    if not memory.is_local or memory.shared or memory.travels or len(memory.allocations) != 1:
        return False
    source = memory.allocations[0]
    if source.name not in ("memref.alloc", "memref.alloca") or len(source.block.region.blocks) > 1:
        return False
    views = [x for x in memory.values if x != source.result]
    users = {user.name for value in memory.values for user in walk.users(value)}
    is_named = all(is_inside(view, loop) for view in views)
    is_named = is_named and types.has_identity_layout(source.result.type)
    return is_named and "memref.extract_aligned_pointer_as_index" not in users


class _Demand(NamedTuple):
    """A read that must see only writes from this position on, in one run of a scope."""

    read: Access
    start: int
    level: int


def _is_privatizable(facts: Dependences, memory: Memory, loop: ir.Operation) -> bool:
    """Whether an iteration, and all that can follow one, writes an element before reading it."""
    users = {user for value in memory.values for user in walk.users(value)}
    facts.allow()
    if not facts.spend(_USE_COST * len(users)):
        return False
    accesses = [x for op in users for x in facts.model.accesses(op) if x.memory is memory]
    accesses.sort(key=lambda x: x.position)
    buffer = memory.allocations[0].result
    writes = [x for x in accesses if x.is_certain and x.base.value == buffer]
    by_place: dict[object, list[Access]] = {}
    for write in writes:
        by_place.setdefault(_place(write), []).append(write)
    positions, doubtful = [x.position for x in writes], []
    reads = [x for x in accesses if not x.is_write]
    for read, start, level in _demands(facts, reads, loop, buffer):
        first, last = bisect(positions, start), bisect_left(positions, read.position)
        if first >= last:
            return False
        alike = (x for place in (_WHOLE, _place(read)) for x in reversed(by_place.get(place, ())))
        if not any(start < x.position and _dominates(x, read) for x in alike):
            doubtful.append((read, writes[first:last][::-1] + writes[last:], level))
    # isl is asked last, since most buffers fail without it.
    return all(x[0].base.value == buffer and _is_covered(facts, *x) for x in doubtful)


def _place(access: Access) -> object:
    """Return what is equal for two accesses that plainly touch the same elements."""
    name, subscripts = next(iter(access.subscripts.items()))
    is_whole = len(access.subscripts) == 1 and len(access.bounds) == len(subscripts)
    return _WHOLE if is_whole else (name, *subscripts)


def _dominates(write: Access, read: Access) -> bool:
    return _precedes(write, read) and write.scope in read.scope.outwards()


def _precedes(write: Access, read: Access) -> bool:
    return write.position < read.position and write.op not in walk.ancestors(read.op)


def _is_covered(facts: Dependences, read: Access, writes: list[Access], level: int) -> bool:
    """Whether each execution of `read` has an earlier one of `writes` to its element."""
    base, model = read.base, facts.model
    first, covers = Execution(model), list[Execution]()
    first.perform(read)
    first.stay_within(zip(read.subscripts[base], model.extents_of(base.value), strict=True))
    for write, depth, loop in _earlier(read, writes, level):
        ours, theirs = read.subscripts[base], write.subscripts[base]
        if not facts.spend(1):
            return False
        if never_equal(ours, theirs, depth, loop, False):
            continue
        cover = Execution(model, first, depth)
        cover.perform(write)
        cover.meet(theirs, ours, loop, False)
        covers += [cover] * cover.is_exact
        if not facts.spend(_COVER_COST):
            return False
        is_due = cover.is_exact and len(covers) in _EARLY_TRIES
        if is_due and facts.ask(presburger.can_happen_without, first, covers) is False:
            return True
    return bool(covers) and facts.ask(presburger.can_happen_without, first, covers) is False


def _earlier(
    read: Access, writes: list[Access], level: int
) -> Iterator[tuple[Access, int, Scope | None]]:
    """Yield each way for a write to come first: in one run of the scope at some depth, and either
    further up in it or in an earlier iteration of a loop.
    """
    for write in writes:
        if _precedes(write, read):
            yield write, read.scope.shared_with(write.scope).depth, None
    for write in writes:
        loops = read.scope.shared_with(write.scope).outwards()
        yield from ((write, x.depth - 1, x) for x in loops if x.depth > level and x.is_ordered)


def _demands(
    facts: Dependences, reads: list[Access], loop: ir.Operation, buffer: ir.Value
) -> Iterator[_Demand]:
    position, scope = facts.aliasing.position, facts.model.scope(walk.body(loop))
    repeating = {x.loop: x for x in scope.outwards() if x.loop is not None}
    ends = {op: position(walk.terminator(walk.blocks(op)[-1])) for op in repeating}
    for read in reads:
        if passed := [op for op, end in ends.items() if end < read.position]:
            # What a loop around `loop` writes may be overwritten by a later run of `loop`.
            yield _Demand(read, ends[passed[-1]], scope.shared_with(read.scope).depth)
            continue
        around = next((x for x in read.scope.outwards() if x.loop in repeating), None)
        if around is not None and around.loop is not None and not is_inside(buffer, around.loop):
            yield _Demand(read, position(around.loop), around.depth)
