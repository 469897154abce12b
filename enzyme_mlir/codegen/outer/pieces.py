"""Cuts the independent iterations of a loop into pieces for threads.

    for %i:                     for %piece (on threads):
      %sum += f(%i)      =>       for %i in %piece: %terms[%i] = f(%i); %own[%piece][...] += g(%i)
      %d[...] += g(%i)          for %piece: %d += %own[%piece]
                                for %i: %sum += %terms[%i]

So a carry sees what it would have seen, in the same order. The pieces depend on the sizes alone.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from mlir import ir

from enzyme_mlir.analysis.indices import Element
from enzyme_mlir.codegen import simd
from enzyme_mlir.codegen.outer.independence import Independence
from enzyme_mlir.codegen.outer.vectorize import vectorize
from enzyme_mlir.codegen.parallel import tasks, work
from enzyme_mlir.ir import buffers, build, rewrite, types, walk
from enzyme_mlir.ir.build import Extent

_ROUND = 1 << 18
"""The most iterations whose terms are held at once."""
_WORK_PER_ELEMENT = 512
"""What a piece must do for each element of the sums, of which it clears and adds a copy."""
_MAX_SUMMING_PIECES = 32


def run_in_pieces(
    loop: ir.Operation, plan: Independence, count: ir.Value, each: Extent, lanes: int
) -> list[ir.Value]:
    """Build the first `count` iterations of `loop`, `lanes` at a time, and return its carries then.

    `loop` counts from 0 by 1, and `each` is the work of one iteration.
    """

    def one_round(start: ir.Value, carries: list[ir.Value]) -> list[ir.Value]:
        size = build.arith("minsi", build.arith("subi", count, start), _ROUND)
        return _Round(loop, plan, start, size, lanes).build(each, carries)

    return list(build.for_loop(0, count, list(loop.operands)[3:], one_round, _ROUND).results)


class _Round:
    def __init__(
        self, loop: ir.Operation, plan: Independence, start: ir.Value, size: ir.Value, lanes: int
    ) -> None:
        self._loop, self._plan, self._lanes = loop, plan, lanes
        self._start, self._size = start, size
        self._groups = build.arith("divui", size, lanes)
        self._terms = {
            x: buffers.allocate_lanes(types.shape(x.type), [size], types.element(x.type))
            for x in plan.terms
        }

    def build(self, each: Extent, carries: list[ir.Value]) -> list[ir.Value]:
        count = self._count_pieces(each)
        sums = [_Sum(buffer, count, self._loop) for buffer in self._plan.sums]

        def piece(number: ir.Value, _: list[ir.Value]) -> list[ir.Value]:
            own = {x.buffer: x.for_piece(number) for x in sums}
            first, end = (
                self._first_iteration(x, count) for x in (number, build.arith("addi", number, 1))
            )
            iterations = build.for_loop(
                first, end, [], lambda x, _: self._iteration(x, own), self._lanes
            )
            if self._lanes > 1:
                vectorize(iterations, list(own.values()))
            return []

        tasks.mark_pieces(build.for_loop(0, count, [], piece))
        for each_sum in sums:
            each_sum.finish()
        results = build.for_loop(0, self._size, carries, self._fold).results
        for buffer in self._terms.values():
            buffers.free(buffer)
        return list(results)

    def _count_pieces(self, each: Extent) -> ir.Value:
        least: Extent = work.PIECE_WORK * (4 if self._lanes > 1 else 1)
        for buffer in self._plan.sums:
            least = simd.add(least, work.product([_WORK_PER_ELEMENT, *build.dims(buffer)]))
        total = build.arith("muli", self._size, each)
        most = _MAX_SUMMING_PIECES if self._plan.sums else work.MAX_PIECES
        count = build.arith("minui", build.arith("divui", total, least), most)
        return build.arith("maxui", build.arith("minui", count, self._groups), 1)

    def _first_iteration(self, piece: ir.Value, count: ir.Value) -> ir.Value:
        group = build.arith("divui", build.arith("muli", piece, self._groups), count)
        return build.arith("addi", self._start, build.arith("muli", group, self._lanes))

    def _iteration(self, iv: ir.Value, own: rewrite.ValueMap) -> list[ir.Value]:
        block = walk.body(self._loop)
        values = {**own, block.arguments[0]: iv}
        for op in walk.ops(block)[:-1]:
            if op not in self._plan.fold:
                rewrite.clone(op, values)
        for term, buffer in self._terms.items():
            buffers.write(values[term], buffer, [build.arith("subi", iv, self._start)])
        return []

    def _fold(self, iteration: ir.Value, carries: list[ir.Value]) -> list[ir.Value]:
        block = walk.body(self._loop)
        values = dict(zip(list(block.arguments)[1:], carries, strict=True))
        for term, buffer in self._terms.items():
            restore = buffers.read if types.is_tensor(term.type) else buffers.load
            values[term] = restore(buffer, [iteration])
        for op in self._plan.fold:
            rewrite.clone(op, values)
        return [values.get(value, value) for value in walk.terminator(block).operands]


class _Sum:
    """A buffer that pieces add to. The first adds in place, and each other to a copy of its own."""

    def __init__(self, buffer: ir.Value, pieces: ir.Value, loop: ir.Operation) -> None:
        self.buffer, self._pieces, self._extents = buffer, pieces, build.dims(buffer)
        known = types.layout(buffer.type).strides
        access = next(x for x in map(Element.of, walk.nested(loop)) if x and x.buffer == buffer)
        lanes, rank = len(known) - len(access.indices), len(known)
        order = [*range(lanes, rank), *range(lanes)]
        self._order = sorted(order, key=lambda axis: known[axis] == 1)
        """The axes of a copy, outermost first."""
        self._strides: list[Extent] = [1] * rank
        self._size: Extent = 1
        for axis in reversed(self._order):
            self._strides[axis] = self._size
            self._size = simd.multiply(self._size, self._extents[axis])
        total = simd.multiply(self._size, build.arith("subi", pieces, 1))
        self._copies = buffers.allocate([total], types.element(buffer.type), like=buffer.type)

    def for_piece(self, number: ir.Value) -> ir.Value:
        """Build the buffer that a piece adds to."""
        type_ = self.buffer.type
        pairs = zip(build.split_extents(self._strides)[0], types.layout(type_).strides, strict=True)
        either = self._type([ours if ours == given else types.DYNAMIC for ours, given in pairs])

        def cleared() -> list[ir.Value]:
            copy = self._copy(number)
            zero = build.constant(0, types.element(type_))
            self._each_element(lambda indices: buffers.write(zero, copy, indices))
            return [buffers.cast(copy, either)]

        is_first = build.cmpi("eq", number, build.index(0))
        return build.if_else(is_first, lambda: [buffers.cast(self.buffer, either)], cleared).result

    def finish(self) -> None:
        """Add the copies in order. An element that got no term may be another thread's."""

        def add_copy(number: ir.Value, _: list[ir.Value]) -> list[ir.Value]:
            copy = self._copy(number)

            def add_element(indices: Sequence[ir.Value]) -> None:
                def add() -> list[ir.Value]:
                    total = build.value("arith.addf", [buffers.load(self.buffer, indices), term])
                    buffers.write(total, self.buffer, indices)
                    return []

                term = buffers.load(copy, indices)
                build.if_else(build.cmpf("une", term, build.constant(0, term.type)), add)

            self._each_element(add_element)
            return []

        build.for_loop(1, self._pieces, [], add_copy)
        buffers.free(self._copies)

    def _type(self, strides: list[int]) -> ir.Type:
        like = self.buffer.type
        layout = types.Layout(strides, types.DYNAMIC)
        return types.memref(types.shape(like), types.element(like), layout, like)

    def _copy(self, number: ir.Value) -> ir.Value:
        offset = build.arith("muli", build.arith("subi", number, 1), self._size)
        view = buffers.Slice([offset], self._extents, self._strides)
        type_ = self._type(build.split_extents(self._strides)[0])
        return view.apply("memref.reinterpret_cast", [self._copies], type_)

    def _each_element(self, visit: Callable[[list[ir.Value]], None]) -> None:
        def element(ivs: list[ir.Value], _: list[ir.Value]) -> list[ir.Value]:
            visit([ivs[self._order.index(axis)] for axis in range(len(ivs))])
            return []

        build.loop_nest([self._extents[axis] for axis in self._order], [], element)
