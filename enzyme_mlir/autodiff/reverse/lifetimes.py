"""Which primal memory the reverse sweep can still use, and the changes that keep it alive."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.aliasing import Aliasing, Memory
from enzyme_mlir.analysis.calls import Summaries
from enzyme_mlir.analysis.dependences import Dependences, describe
from enzyme_mlir.analysis.indices import Element, is_inside
from enzyme_mlir.autodiff.tidy.allocas import on_heap
from enzyme_mlir.errors import error_at
from enzyme_mlir.ir import build, rewrite, types, walk

REPLAY_MARK = "enzyme.replay"
"""Marks a call that stands for a checkpointed loop, which the reverse sweep runs again."""

Stable = tuple[int, ...] | None
"""The arguments that the caller of a split function leaves alone until its reverse half runs.

It is None for a function that holds both sweeps, so that nothing comes between them.
"""

_SAVE, _RESTORE = "llvm.intr.stacksave", "llvm.intr.stackrestore"
_MAX_STORES = 64
"""A load that more may follow is saved without asking, so that the time stays linear."""


class Lifetimes:
    def __init__(self, aliasing: Aliasing, stable: Stable, replays: Summaries[bool]) -> None:
        self._aliasing = aliasing
        self.dependences = Dependences(aliasing)
        self.knows, self.position = aliasing.knows, aliasing.position
        self._stable = stable
        self._entry = walk.body(aliasing.function)
        self.adopted: set[ir.Operation] = set()
        """The allocations that the reverse sweep frees, when it gets back to them."""
        self._dropped: set[ir.Operation] = set()
        self._deferred: set[ir.Operation] = set()
        self._frees: dict[Memory | None, list[ir.Operation]] = {}
        replaying = []
        for op in aliasing.ops:
            if behaviour.is_arithmetic(op.name):
                continue
            if behaviour.SHADOW_MARK in op.attributes:
                (self.adopted if len(op.results) else self._dropped).add(op)
            for memory in aliasing.own_effects(op).frees:
                self._frees.setdefault(None if memory.shared else memory, []).append(op)
            callee = aliasing.module.symbols.callee(op)
            if callee is not None and (REPLAY_MARK in op.attributes or replays[callee]):
                replaying.append(op)
        for call in replaying:
            for handle in behaviour.handles(call.operands):
                self._pin(aliasing.memory(handle), call)

    def obstacle(
        self, handle: ir.Value, op: ir.Operation, after: bool = False, by_element: bool = False
    ) -> str | None:
        """Return why the reverse sweep cannot find what `op` found or left in `handle`, if so.

        With `by_element`, only the elements count that the load or store `op` touches.
        """
        if not self._aliasing.knows(op, handle) or types.is_stack(handle.type):
            return "may have changed by the reverse sweep"
        memory, start = self._aliasing.memory(handle), self._aliasing.earliest(op)
        start += after and start == self._aliasing.position(op)
        if self.is_exposed(memory):
            return "may be overwritten from outside the function before the reverse sweep"
        for free in self._frees_of(memory):
            if not self._can_defer(free):
                return f"may be freed by {describe(free)}"
        for source in memory.allocations:
            if self._stable is not None or source.block != self._entry:
                return f"is in memory from {describe(source)}, which is gone by the reverse sweep"
        writers = self._aliasing.writers(memory, start)
        if (writer := self._overwriter(op, writers) if by_element else next(writers, None)) is None:
            return None
        is_same = memory in self._aliasing.own_effects(writer).writes
        proviso = "" if is_same else ", if their buffers overlap"
        return f"may be overwritten by {describe(writer)}{proviso}"

    def _overwriter(self, op: ir.Operation, writers: Iterator[ir.Operation]) -> ir.Operation | None:
        """Return one of `writers` that may change an element that `op` has touched.

        The reverse sweep writes primal memory to replay checkpointed loops. But it puts back only
        what was there after the ops that it has yet to undo, so that changes no such element.
        """
        stores = list(islice(writers, _MAX_STORES))
        if (last := next(writers, None)) is not None or not stores:
            return last
        for store in stores:
            if not (self._is_by_index(op) and self._is_by_index(store)):
                return store
        return self.dependences.overwriter(op, stores)

    def is_intact(self, op: ir.Operation, edge: ir.Operation, after: bool) -> bool:
        """Whether what `op` loads or stores is in its buffer just before `edge`, or `after` it.

        `edge` is a loop around `op`, or comes before or after one in the same block.
        """
        aliasing, facts = self._aliasing, self.dependences
        if not self._is_by_index(op):
            return False
        own, memory = walk.holder(op, edge.block), facts.accesses_in(op)[0].memory
        first, last = (own, edge) if after else (edge, own)
        start, stop = self.position(first), self.position(walk.terminator(walk.body(last)))
        stores = list(islice(aliasing.writers(memory, start, stop), _MAX_STORES))
        is_freed = any(start < self.position(x) < stop for x in self._frees_of(memory))
        if is_freed or len(stores) == _MAX_STORES or not all(map(self._is_by_index, stores)):
            return False
        return facts.overwriter(op, stores, own, earlier=not after) is None

    def _is_by_index(self, op: ir.Operation) -> bool:
        """Whether `op` accesses elements of a buffer, which no rule has replaced since."""
        return Element.of(op) is not None and all(
            self._aliasing.knows(op, x.base.value) for x in self.dependences.accesses_in(op)
        )

    def is_exposed(self, memory: Memory) -> bool:
        """Whether code outside the function may write `memory` before the reverse sweep."""
        if self._stable is not None and any(i not in self._stable for i in memory.arguments):
            return True
        return memory.foreign

    def keep(self, handle: ir.Value) -> None:
        """Note that the reverse sweep does use the memory of a handle that has no `obstacle`."""
        self._deferred.update(self._frees_of(self._aliasing.memory(handle)))

    def apply(self, end: ir.Operation) -> None:
        """Change the forward sweep's allocations and frees. `end` ends the reverse sweep."""
        if self._stable is None:
            _keep_frame(self._aliasing)
        for op in sorted(self._deferred - self._dropped, key=self._aliasing.position):
            op.move_before(end)
        for op in self._dropped:
            op.erase()
        for op in self.adopted:
            rewrite.discard(op, behaviour.SHADOW_MARK)
            if op.name == "memref.alloca":
                with build.before(op):
                    rewrite.replace(op, [on_heap(op)])

    def _frees_of(self, memory: Memory) -> list[ir.Operation]:
        return self._frees.get(None if memory.shared else memory, [])

    def _can_defer(self, free: ir.Operation) -> bool:
        is_plain = behaviour.role(free) in ("memref.dealloc", behaviour.FREE)
        return self._stable is None and is_plain and free.block == self._entry

    def _pin(self, memory: Memory, call: ir.Operation) -> None:
        """Keep `memory` allocated until the reverse sweep is past `call`."""
        frees = [x for x in self._frees_of(memory) if x not in self._dropped]
        if all(map(self._can_defer, frees)):
            self._deferred.update(frees)
        else:
            for free in frees:
                if memory in self._aliasing.own_effects(free).frees:
                    self.adopted.update(self._freed_by(free, memory, call))
                    self._dropped.add(free)
        for op in memory.allocations:
            if op.name == "memref.alloca" and (self._stable is not None or op.block != self._entry):
                self.adopted.add(op)

    def _freed_by(
        self, free: ir.Operation, memory: Memory, call: ir.Operation
    ) -> list[ir.Operation]:
        """Return the allocations that the reverse sweep must free in place of `free`."""
        if (source := behaviour.freed_allocation(free)) is not None:
            return [source]
        if free.name == "memref.dealloc":
            returned = any(x in memory.values for x in walk.terminator(self._entry).operands)
            plain = all(op.name.startswith("memref.") for op in memory.allocations)
            if memory.is_local and plain and not returned:
                return memory.allocations
        problem = "one of its buffers may be freed by the time it is replayed"
        raise error_at(call, f"cannot checkpoint this loop: {problem}")


def _keep_frame(aliasing: Aliasing) -> None:
    """Limit the stack restores of a function that holds both sweeps. Freeing less is safe.

    The reverse sweep may read again what the entry block allocated, tapes included. So no restore
    may go back to a point of that block.
    """
    function = aliasing.function
    for restore in walk.named(function, _RESTORE):
        sources = map(walk.definer, aliasing.memory(restore.operands[0]).values)
        saves = [op.result for op in sources if op is not None and op.name == _SAVE]
        outer = list(walk.ancestors(restore))
        outer = outer[: outer.index(function)]
        if outer and saves and all(is_inside(save, outer[-1]) for save in saves):
            continue
        loops = [op for op in outer if op.name != "scf.if"]
        if loops and not any(is_inside(save, loops[-1]) for save in saves):
            with build.before(loops[-1]):
                restore.operands[0] = build.value(_SAVE, [], restore.operands[0].type)
        else:
            restore.erase()
