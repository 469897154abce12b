"""Running the threads of a block one at a time. A turn ends at a barrier, or with the thread."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from enzyme_mlir.errors import Error
from enzyme_mlir.launcher.plan import WARP


class Turn(NamedTuple):
    thread: int
    block_barriers: int = 0
    """How many its block has passed."""
    warp_barriers: int = 0


class Block:
    """Threads run last first, and a warp gets as far ahead of the others as its barriers allow."""

    def __init__(self, threads: int, on_turn_end: Callable[[Turn], None]) -> None:
        self._on_turn_end = on_turn_end
        self._turns = {thread: Turn(thread) for thread in reversed(range(threads))}
        """Of the threads that have not ended."""
        self._ready = deque(self._turns)
        self._waiting: dict[int, int] = {}
        self._gates = [threading.Lock() for _ in self._turns]
        self._vetoed: set[tuple[int, int]] = set()
        """Each warp with a thread that voted no, and how many of its barriers came before."""
        self._running = 0
        self._diverged = False

    def run(self, body: Callable[[int], object]) -> None:
        def main(thread: int) -> None:
            self._gates[thread].acquire()
            body(thread)
            self._on_turn_end(self._turns.pop(thread))
            self._hand_over()

        workers = [threading.Thread(target=main, args=[thread]) for thread in self._turns]
        for gate in self._gates:
            gate.acquire()
        for worker in workers:
            worker.start()
        self._hand_over()
        for worker in workers:
            worker.join()
        if self._diverged:
            raise Error("the threads of a block wait at different barriers")

    def barrier(self, number: int) -> None:
        """Wait for the block, or with the number 0 for the warp."""
        thread = self._running
        self._on_turn_end(self._turns[thread])
        self._waiting[thread] = number
        self._hand_over()
        self._gates[thread].acquire()

    def vote(self, holds: int) -> bool:
        """Wait for the warp, and return whether it `holds` in all its threads."""
        ballot = self._running // WARP, self._turns[self._running].warp_barriers
        if not holds:
            self._vetoed.add(ballot)
        self.barrier(0)
        return ballot not in self._vetoed

    def _hand_over(self) -> None:
        first = self._running - self._running % WARP
        if not self._ready or not first <= self._ready[0] < first + WARP:
            warp = [x for x in reversed(range(first, first + WARP)) if x in self._turns]
            if all(self._waiting.get(thread) == 0 for thread in warp):
                self._release(warp, "warp_barriers")
        if not self._ready:
            self._diverged |= len(set(self._waiting.values())) > 1
            self._release(list(self._turns), "block_barriers")
        if self._ready:
            self._running = self._ready.popleft()
            self._gates[self._running].release()

    def _release(self, threads: list[int], field: str) -> None:
        for thread in reversed(threads):
            turn = self._turns[thread]
            self._turns[thread] = turn._replace(**{field: getattr(turn, field) + 1})
            del self._waiting[thread]
            self._ready.appendleft(thread)
