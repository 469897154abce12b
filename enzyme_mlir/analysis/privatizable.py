"""Finds the buffers that a loop can privatize: no iteration sees what another left in them."""

from __future__ import annotations

from bisect import bisect, bisect_left
from collections.abc import Iterator
from functools import cache, partial
from typing import NamedTuple

from mlir import ir

from enzyme_mlir.analysis.aliasing import Aliasing, Memory
from enzyme_mlir.analysis.dependences import LOOP_BUDGET, Dependences, presburger
from enzyme_mlir.analysis.dependences.model import Access, Scope, never_equal
from enzyme_mlir.analysis.dependences.presburger import Execution
from enzyme_mlir.analysis.indices import is_inside
from enzyme_mlir.ir import types, walk

_WHOLE = "whole"
_USE_COST, _COVER_COST = 4, 10
_EARLY_TRIES = (1, 4)
"""The nearest writes mostly suffice, so isl is asked when there are this many."""


class ScratchBuffers:
    """Answers for the loops of one function, as it stood when `aliasing` was made."""

    def __init__(self, aliasing: Aliasing) -> None:
        self.aliasing = aliasing
        self._is_plain = cache(_is_plain)
        self._uses = cache(partial(_Uses, Dependences(aliasing)))

    def of(self, loop: ir.Operation) -> list[ir.Operation]:
        """Return the allocations outside `loop` that each iteration could make for itself."""
        written = list(filter(self._is_plain, self.aliasing.effects(loop).writes))
        written.sort(key=lambda memory: self.aliasing.position(memory.allocations[0]))
        return [x.allocations[0] for x in written if self._uses(x).are_private_to(loop)]


def _is_plain(memory: Memory) -> bool:
    """Whether this is one row-major buffer of the function's own, whose address nothing sees."""
    if not memory.is_local or memory.shared or memory.travels or len(memory.allocations) != 1:
        return False
    source = memory.allocations[0]
    if source.name not in ("memref.alloc", "memref.alloca") or len(source.block.region.blocks) > 1:
        return False
    users = {user.name for value in memory.values for user in walk.users(value)}
    is_seen = "memref.extract_aligned_pointer_as_index" in users
    return types.has_identity_layout(source.result.type) and not is_seen


class _Demand(NamedTuple):
    """A read that must see only writes from this position on, in one run of a scope."""

    read: Access
    start: int
    level: int


class _Uses:
    """The accesses to one plain buffer."""

    def __init__(self, facts: Dependences, memory: Memory) -> None:
        self._facts, self._buffer = facts, memory.allocations[0].result
        self._views = [x for x in memory.values if x != self._buffer]
        users = {user for value in memory.values for user in walk.users(value)}
        self._cost = _USE_COST * len(users)
        ops = users if self._cost <= LOOP_BUDGET else ()
        accesses = [x for op in ops for x in facts.model.accesses(op) if x.memory is memory]
        accesses.sort(key=_position)
        self._reads = [x for x in accesses if not x.is_write]
        self._writes = [x for x in accesses if x.is_certain and x.base.value == self._buffer]
        self._by_place: dict[object, list[Access]] = {}
        for write in self._writes:
            self._by_place.setdefault(_place(write), []).append(write)
        self._sources: dict[tuple[int, int], int] = {}
        """For a read and a level: the first of some writes that are all it sees."""

    def are_private_to(self, loop: ir.Operation) -> bool:
        """Whether `loop` knows the buffer by one name, and an iteration, and all that can follow
        one, writes an element before reading it.
        """
        self._facts.allow()
        if not self._facts.spend(self._cost) or not all(is_inside(x, loop) for x in self._views):
            return False
        doubtful = []
        for demand in _demands(self._facts, self._reads, loop, self._buffer):
            read, start, level = demand
            if start < self._sources.get((id(read), level), -1):
                continue
            if not _between(self._writes, demand):
                return False
            alike = (self._by_place.get(place, []) for place in (_WHOLE, _place(read)))
            nearest = (x for writes in alike for x in _between(writes, demand))
            if write := next((x for x in nearest if _dominates(x, read)), None):
                self._sources[id(read), level] = write.position
            else:
                doubtful.append(demand)
        # isl is asked last, since most buffers fail without it.
        return all(map(self._is_covered, doubtful))

    def _is_covered(self, demand: _Demand) -> bool:
        read, _, level = demand
        later = self._writes[bisect_left(self._writes, read.position, key=_position) :]
        writes = _between(self._writes, demand) + later
        covers = read.base.value == self._buffer and _covers(self._facts, read, writes, level)
        if covers:
            self._sources[id(read), level] = min(map(_position, [writes[0], *covers]))
        return bool(covers)


def _position(access: Access) -> int:
    return access.position


def _between(writes: list[Access], demand: _Demand) -> list[Access]:
    """Return the writes from the start of a demand to its read, nearest first."""
    first = bisect(writes, demand.start, key=_position)
    return writes[first : bisect_left(writes, demand.read.position, key=_position)][::-1]


def _place(access: Access) -> object:
    """Return what is equal for two accesses that plainly touch the same elements."""
    name, subscripts = next(iter(access.subscripts.items()))
    is_whole = len(access.subscripts) == 1 and len(access.bounds) == len(subscripts)
    return _WHOLE if is_whole else (name, *subscripts)


def _dominates(write: Access, read: Access) -> bool:
    return _precedes(write, read) and write.scope in read.scope.outwards()


def _precedes(write: Access, read: Access) -> bool:
    return write.position < read.position and write.op not in walk.ancestors(read.op)


def _covers(facts: Dependences, read: Access, writes: list[Access], level: int) -> list[Access]:
    """Return some of `writes` that have written the element before each execution of `read`."""
    base, model = read.base, facts.model
    first, covers, found = Execution(model), list[Execution](), []
    first.perform(read)
    first.stay_within(zip(read.subscripts[base], model.extents_of(base.value), strict=True))

    def suffice() -> bool:
        return facts.ask(presburger.can_happen_without, first, covers) is False

    for write, depth, loop in _earlier(read, writes, level):
        ours, theirs = read.subscripts[base], write.subscripts[base]
        if not facts.spend(1):
            return []
        if never_equal(ours, theirs, depth, loop, False):
            continue
        cover = Execution(model, first, depth)
        cover.perform(write)
        cover.meet(theirs, ours, loop, False)
        if not facts.spend(_COVER_COST):
            return []
        if cover.is_exact:
            covers.append(cover)
            found.append(write)
            if len(covers) in _EARLY_TRIES and suffice():
                return found
    return found if covers and suffice() else []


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
