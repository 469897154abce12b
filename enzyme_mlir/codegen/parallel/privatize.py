"""Privatization: a copy, for each iteration or each chunk of them, of what all would write."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.indices import Element, is_inside
from enzyme_mlir.analysis.joins import Range
from enzyme_mlir.analysis.reductions import SUM, Reduction
from enzyme_mlir.autodiff.iterations import clone_iteration
from enzyme_mlir.codegen import simd
from enzyme_mlir.codegen.parallel.work import MAX_CHUNKS
from enzyme_mlir.ir import buffers, build, rewrite, types, walk
from enzyme_mlir.ir.build import Extent
from enzyme_mlir.ir.loops import inits_of, restrict

REDUCTION = "enzyme.reduction"
"""Marks the store of an `element += term` that the iterations of a parallel loop share."""


def privatize_scratch(loop: ir.Operation, scratch: Sequence[ir.Operation]) -> ir.Operation:
    """Build a copy of `loop`, from 0 by 1, whose iterations allocate `scratch` for themselves."""
    iterations = Range.of(loop)

    def body(number: ir.Value, carries: list[ir.Value]) -> list[ir.Value]:
        return clone_iteration(loop, [iterations.iv(number), *carries], scratch)

    return build.for_loop(0, iterations.count(), inits_of(loop), body)


def shared_sums(loop: ir.Operation) -> dict[ir.Value, int]:
    """Return the buffers that `loop` is marked to add to, each with its number of lane axes."""
    stores = (op for op in walk.named(loop, *behaviour.STORES) if REDUCTION in op.attributes)
    return {
        x.buffer: len(types.shape(x.buffer.type)) - len(x.indices)
        for x in map(Element.of, stores)
        if x is not None and not is_inside(x.buffer, loop)
    }


class PrivateReductions:
    """The reductions of a loop that is cut into chunks: its carries and its `shared_sums`.

    The first chunk works on the real thing, and each other on a copy that starts as the identity.
    The copies are combined in order, so no result depends on which thread ran which chunk.
    """

    def __init__(self, loop: ir.Operation, kinds: Sequence[Reduction], chunks: ir.Value) -> None:
        self._loop = loop
        self._sums = [_Copies(x, SUM, chunks, lanes) for x, lanes in shared_sums(loop).items()]
        self._carries = []
        for kind, init in zip(kinds, inits_of(loop), strict=True):
            buffers.write(init, total := buffers.allocate([], init.type, "memref.alloca"))
            self._carries.append(_Copies(total, kind, chunks, 0))

    def run(self, chunk: ir.Value) -> None:
        """Move the loop here, and have it work on the copies of this chunk."""
        own = {x.total: x.private(chunk) for x in self._sums}
        for access in walk.named(self._loop, *behaviour.LOADS, *behaviour.STORES):
            rewrite.substitute(access, own)
            rewrite.discard(access, REDUCTION)
        totals = [x.private(chunk) for x in self._carries]
        restrict(self._loop, inits=[buffers.load(total, []) for total in totals])
        rewrite.move_here(self._loop)
        for result, total in zip(self._loop.results, totals, strict=True):
            buffers.write(result, total)

    def combine(self) -> list[ir.Value]:
        """Build what follows the last chunk, and return the results of the whole loop."""
        for copies in self._sums + self._carries:
            copies.combine()
        return [buffers.load(x.total, []) for x in self._carries]


class _Copies:
    """The copies of the buffer `total`, one after the other in a flat buffer."""

    def __init__(self, total: ir.Value, kind: Reduction, chunks: ir.Value, lanes: int) -> None:
        self.total, self._kind, self._chunks, self._extents = total, kind, chunks, build.dims(total)
        known, self._element = types.layout(total.type).strides, types.element(total.type)
        order = [*range(lanes, len(known)), *range(lanes)]
        self._order = sorted(order, key=lambda axis: known[axis] == 1)
        """The axes of a copy, outermost first."""
        self._strides: list[Extent] = [1] * len(known)
        self._size: Extent = 1
        for axis in reversed(self._order):
            self._strides[axis] = self._size
            self._size = build.multiply(self._size, self._extents[axis])
        if known:
            length = build.multiply(self._size, build.arith("subi", chunks, 1))
            self._copies = buffers.allocate([length], self._element, like=total.type)
        else:
            self._copies = buffers.allocate(
                [MAX_CHUNKS], self._element, "memref.alloca", total.type
            )

    def private(self, chunk: ir.Value) -> ir.Value:
        """Build the buffer that a chunk reduces into."""
        ours, given = build.split_extents(self._strides)[0], types.layout(self.total.type).strides
        either = self._type(
            [x if x == y else types.DYNAMIC for x, y in zip(ours, given, strict=True)]
        )

        def fresh() -> list[ir.Value]:
            copy, identity = self._copy(chunk), self._kind.identity(self._element)
            self._each_element(lambda indices: buffers.write(identity, copy, indices))
            return [buffers.cast(copy, either)]

        is_first = build.cmpi("eq", chunk, build.index(0))
        return build.if_else(is_first, lambda: [buffers.cast(self.total, either)], fresh).result

    def combine(self) -> None:
        """An element that got no term is left alone, since it may be another thread's."""

        def take(copy: ir.Value, indices: list[ir.Value]) -> None:
            part = buffers.load(copy, indices)
            has_terms = simd.differ(part, self._kind.identity(self._element))
            with build.at_start(walk.body(build.if_else(has_terms, list))):
                combined = self._kind.apply(buffers.load(self.total, indices), part)
                buffers.write(combined, self.total, indices)

        build.each(1, self._chunks, 1, lambda k: self._each_element(partial(take, self._copy(k))))
        if self._extents:
            buffers.free(self._copies)

    def _type(self, strides: list[int]) -> ir.Type:
        like, layout = self.total.type, types.Layout(strides, types.DYNAMIC)
        return types.memref(types.shape(like), self._element, layout, like)

    def _copy(self, chunk: ir.Value) -> ir.Value:
        offset = build.arith("muli", build.arith("subi", chunk, 1), self._size)
        view = buffers.Slice([offset], self._extents, self._strides)
        type_ = self._type(build.split_extents(self._strides)[0])
        return view.apply("memref.reinterpret_cast", [self._copies], type_)

    def _each_element(self, visit: Callable[[list[ir.Value]], object]) -> None:
        def element(ivs: list[ir.Value], _: list[ir.Value]) -> list[ir.Value]:
            visit([ivs[self._order.index(axis)] for axis in range(len(ivs))])
            return []

        with ir.Location.unknown():  # Remarks would take these for the user's loop.
            build.loop_nest([self._extents[axis] for axis in self._order], [], element)
