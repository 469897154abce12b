"""Stacks that grow without copying.

The entries lie in segments, each twice as long as the one before. A push or a pop works on the
current segment as it would on a stack that is one buffer, and changes segment where that one would
grow or fail. A segment that has been left stays until the stack dies.
"""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.autodiff.lower.stack_buffers import (
    EMPTY,
    FIRST_CAPACITY,
    Stack,
    free_each,
    lower_stacks,
    when,
)
from enzyme_mlir.ir import buffers, build

_CURRENT, _NEWEST = 1, 2
"""Where `numbers` has these segments. They count from 1, and segment k is at `holder[k]`."""


class SegmentedStack(Stack):
    SHAPES = ([64], [3])

    def start(self) -> None:
        super().start()
        buffers.write(self.entries(), self.holder, [first := build.index(1)])
        for position in (_CURRENT, _NEWEST):
            buffers.write(first, self.numbers, [build.index(position)])

    def depth(self) -> ir.Value:
        below = build.arith("subi", self.capacity(), FIRST_CAPACITY)
        return build.arith("addi", below, self.count())

    def grow(self) -> None:
        following = build.arith("addi", self._number(_CURRENT), 1)
        with when(build.cmpi("sgt", following, self._number(_NEWEST))):
            segment = self.allocate(build.arith("muli", self.capacity(), 2))
            buffers.write(segment, self.holder, [following])
            buffers.write(following, self.numbers, [build.index(_NEWEST)])
        self._enter(following)
        self.set_count(0)

    def shrink(self) -> None:
        previous = build.arith("subi", self._number(_CURRENT), 1)
        build.require(build.cmpi("sgt", previous, 0), EMPTY)
        self._enter(previous)
        self.set_count(self.capacity())

    def reach_top(self) -> None:
        with when(build.cmpi("eq", self.count(), 0)):
            self.seldom(self.shrink)

    def destroy(self) -> None:
        free_each(self.holder, 1, build.arith("addi", self._number(_NEWEST), 1))

    def _number(self, position: int) -> ir.Value:
        return buffers.load(self.numbers, [build.index(position)])

    def _enter(self, number: ir.Value) -> None:
        self.set_entries(buffers.load(self.holder, [number]))
        buffers.write(number, self.numbers, [build.index(_CURRENT)])


def segment_stacks(module: ir.Operation) -> None:
    """Lower every stack and slot.

    enzyme.push %s, %x   ==>   if %count == %capacity { call @enzyme.grow }
                               memref.store %x, %segment[%count]
    """
    lower_stacks(module, SegmentedStack)
