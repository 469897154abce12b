"""Copies of the elements that loops read, which tape each once however often it is read.

                                              old[k, j] = b[k, j] for 0 < k < n, j < n
    for i, j, k > i:                          for i, j, k > i:
      b[i, j] += a[k, i] * b[k, j]     ==>      b[i, j] += a[k, i] * b[k, j]
    reverse:                                  reverse:
      da[k, i] += db[i, j] * b[k, j]            da[k, i] += db[i, j] * old[k, j]

A snapshot is taken before a loop that reads its elements before it writes them, or after one that
reads them last. That saves a power of n where an inner loop repeats a load, as in a product or a
filter, and a factor where several loads read one array, as in a stencil. Snapshots are made after
the adjoints, so shadows know nothing of them.

A snapshot has an axis for each subscript that varies in the loop, or for each stride in it:
`a[i * n + k]` gets two. These follow the axes of the loops around it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from math import prod
from typing import NamedTuple

from mlir import ir

from enzyme_mlir.analysis.calls import post_order
from enzyme_mlir.analysis.dependences.model import Scope
from enzyme_mlir.analysis.extrema import builder_for, can_build, greatest, least, symbols_in
from enzyme_mlir.analysis.indices import Element, is_inside
from enzyme_mlir.analysis.joins import PARALLEL_MARK
from enzyme_mlir.analysis.polynomials import ONE, ZERO, Monomial, Polynomial, Symbol
from enzyme_mlir.autodiff.reverse import costs, tape_remarks
from enzyme_mlir.autodiff.reverse.indexed_tapes import IndexedTapes, Nest
from enzyme_mlir.autodiff.reverse.lifetimes import Lifetimes
from enzyme_mlir.ir import buffers, build, remarks, walk

_MAX_DEPTH = 10
"""How many loops and branches may lie between a snapshot and its loads."""
_NEAR = 16
"""Loads share a snapshot if their ranges start within about half of this."""


class Axis(NamedTuple):
    """`stride * steps` is a term of the subscript of a `dimension`, with `low <= steps <= high`."""

    dimension: int
    stride: Polynomial
    steps: Polynomial
    low: Polynomial
    high: Polynomial


class Footprint(NamedTuple):
    """A box around the elements that a load or a store touches in one run of a loop."""

    access: ir.Operation
    loop: ir.Operation
    axes: list[Axis]
    fixed: tuple[Polynomial, ...]
    """What each subscript adds to the terms of its axes."""

    @property
    def buffer(self) -> ir.Value:
        return self.access.operands[self.access.name == "memref.store"]

    @property
    def value(self) -> ir.Value:
        return self.access.operands[0] if self.access.name == "memref.store" else self.access.result

    @property
    def key(self) -> object:
        """What is equal for footprints that are a few elements apart at most."""
        ranges = [
            (*x[:2], x.low - x.low.offset, x.high - x.high.offset, round(x.low.offset / _NEAR))
            for x in self.axes
        ]
        return self.loop.block, self.buffer, self.fixed, *ranges


@dataclass(eq=False)
class Snapshot:
    """One copy for these footprints. It comes before the loop of the first, or else after it."""

    members: list[Footprint]
    is_after: bool = False

    @property
    def loop(self) -> ir.Operation:
        return self.members[0].loop

    @property
    def axes(self) -> list[Axis]:
        return [
            alike[0]._replace(
                low=min((x.low for x in alike), key=lambda x: x.offset),
                high=max((x.high for x in alike), key=lambda x: x.offset),
            )
            for alike in zip(*(x.axes for x in self.members), strict=True)
        ]


class Snapshots:
    """Those of one function. `weight` guesses how often a block runs."""

    def __init__(
        self, tapes: IndexedTapes, lifetimes: Lifetimes, weight: Callable[[ir.Block], int]
    ) -> None:
        self._tapes, self._model = tapes, tapes.model
        self._lifetimes, self._weight = lifetimes, weight

    def offer(self, worth: Mapping[ir.Operation, int]) -> list[Snapshot]:
        """Return snapshots that may pay, and at most one for each of these loads and stores.

        The `worth` of each is what its value costs the reverse sweep without one.
        """
        groups: dict[object, list[Footprint]] = {}
        for access in sorted(worth, key=self._lifetimes.position):
            for footprint in self._footprints(access):
                groups.setdefault(footprint.key, []).append(footprint)

        def share(snapshot: Snapshot) -> float:
            return self.cost(snapshot) / sum(worth[x.access] for x in snapshot.members)

        def rank(snapshot: Snapshot) -> tuple[float, int]:
            return share(snapshot), self._tapes.scope(snapshot.loop).depth

        offered, served = [], set[ir.Operation]()
        for group in sorted(map(Snapshot, groups.values()), key=rank):
            for is_after in (False, True):
                left = [x for x in group.members if x.access not in served]
                if not left or share(Snapshot(left)) >= 1:
                    break
                for snapshot in self._split(left[::-1] if is_after else left, is_after):
                    if share(snapshot) < 1:
                        offered.append(snapshot)
                        served.update(x.access for x in snapshot.members)
        return offered

    def cost(self, snapshot: Snapshot) -> int:
        scope, element = self._tapes.scope(snapshot.loop), snapshot.members[0].value.type
        lengths = [x.high - x.low + 1 for x in snapshot.axes]
        size = prod(costs.guess(greatest(self._model, x, scope, 0) or x) for x in lengths)
        is_stacked = self._nest(snapshot) is None
        return costs.copying(element, size, is_stacked) * self._weight(snapshot.loop.block)

    def _split(self, footprints: Sequence[Footprint], is_after: bool) -> list[Snapshot]:
        """Group the footprints that find their elements as they are at one point."""
        found: list[Snapshot] = []
        for each in (x for x in footprints if is_after or x.access.name == "memref.load"):
            is_intact = partial(self._lifetimes.is_intact, each.access, after=is_after)
            if found and is_intact(found[-1].loop):
                found[-1].members.append(each)
            elif is_intact(each.loop):
                found.append(Snapshot([each], is_after))
        return found

    def _footprints(self, access: ir.Operation) -> Iterator[Footprint]:
        """Yield one for each loop around `access`, as far out as its subscripts can be bounded."""
        element, loops, guarded = Element.of(access), list[ir.Operation](), 0
        assert element is not None
        for op in islice(walk.ancestors(access), _MAX_DEPTH):
            if op.name == "scf.if":
                guarded = len(loops)
                continue
            if op.name != "scf.for" or is_inside(element.buffer, op):
                return
            loops.append(op)
            depth = self._model.scope(op.block).depth
            counts = [self._tapes.most_iterations(x, depth) for x in loops]
            if not all(x and can_build(x, op) for x in counts):
                return
            # A branch may seldom be taken, so only the loops around it can pay for a copy.
            footprint = self._footprint(access, element.indices, op)
            if footprint and (not guarded or len(footprint.axes) <= len(loops) - guarded):
                yield footprint

    def _footprint(
        self, access: ir.Operation, subscripts: Sequence[ir.Value], loop: ir.Operation
    ) -> Footprint | None:
        model, axes, fixed = self._model, list[Axis](), list[Polynomial]()
        scope, depth = model.scope(access.block), model.scope(loop.block).depth
        for dimension, subscript in enumerate(subscripts):
            fixed.append(model.exact(model.of(subscript)))
            for stride, steps in _by_stride(fixed[-1], depth).items():
                fixed[-1] -= stride * steps
                low, high = (find(model, steps, scope, depth) for find in (least, greatest))
                if low is None or high is None:
                    return None
                axes.append(Axis(dimension, stride, steps, low, high))
        needed = [*fixed, *(x for axis in axes for x in axis[1:])]
        if _is_banded(axes, scope, depth) or not all(can_build(x, loop) for x in needed):
            return None
        return Footprint(access, loop, axes, tuple(fixed))

    def _nest(self, snapshot: Snapshot) -> Nest | None:
        """Return the loops around a snapshot, if one tape can hold it for all their iterations."""
        nest = self._tapes.nest(walk.body(snapshot.loop))
        return None if nest is None or self._extents(snapshot, nest[0]) is None else nest[:-1]

    def _extents(self, snapshot: Snapshot, outermost: ir.Operation) -> list[Polynomial] | None:
        """Bound the axes over all iterations of `outermost`. They are empty if no load runs."""
        model, tapes = self._model, self._tapes
        scope, depth = tapes.scope(snapshot.loop), tapes.scope(outermost).depth - 1
        runs, extents = ZERO, []
        for each in snapshot.members:
            loops = [x for x in walk.around(each.access, each.loop.parent) if x.name == "scf.for"]
            reached = ONE
            for count in (tapes.most_iterations(loop, depth) for loop in loops):
                if count is not None and can_build(count, outermost):
                    reached = model.apply("and", reached, model.apply("sgt", count, ZERO))
            runs = model.apply("or", runs, reached)
        for axis in snapshot.axes:
            if (length := greatest(model, axis.high - axis.low + 1, scope, depth)) is None:
                return None
            extent = model.apply("maxsi", length, ZERO)
            is_static = extent.constant is not None
            extents.append(extent if is_static else model.apply("select", runs, extent, ZERO))
        return extents if all(can_build(x, outermost) for x in extents) else None

    def take(self, snapshot: Snapshot, reason: str) -> dict[ir.Value, ir.Operation]:
        """Build a snapshot. Return the op that reads from it the value of each member.

        Those ops stand by the members. They are patterns for the reverse sweep, to be erased.
        """
        tapes, loop, nest = self._tapes, snapshot.loop, self._nest(snapshot)
        outermost, axes = nest[0] if nest else loop, snapshot.axes
        bounds, element = self._extents(snapshot, outermost), snapshot.members[0].value.type
        assert bounds is not None
        following = next(walk.following(loop)) if snapshot.is_after else loop
        with build.before(outermost if nest else following), loop.location:
            extents = [tapes.extent(x, outermost.block) for x in bounds]
            if nest is None:
                copy = buffers.allocate(extents, element)
            else:
                copy = tapes.allocate(nest, extents, element)
        with build.before(following), remarks.scaffolding(loop):
            store = self._copy(snapshot, copy, tapes.place(nest) if nest else [], extents)
            if nest is None:
                with snapshot.members[0].access.location:
                    store, temporary = buffers.read(copy).owner.operation, copy
                copy = store.result
                buffers.free(temporary)
        tape_remarks.mark(store, reason)
        readers = {}
        for each in snapshot.members:
            with build.before(each.access):
                offsets = [x.steps - y.low for x, y in zip(each.axes, axes, strict=True)]
                indices = map(builder_for(self._model, each.access.block, offsets).number, offsets)
                value = buffers.load(copy, [*(tapes.place(nest) if nest else []), *indices])
            readers[each.value] = value.owner.operation
        return readers

    def _copy(
        self,
        snapshot: Snapshot,
        copy: ir.Value,
        place: list[ir.Value],
        extents: Sequence[build.Extent],
    ) -> ir.Operation:
        """Build the loops that fill `copy` at `place`, and return their store.

        A box may reach outside the buffer, as where a load is guarded. That part is left out.
        """
        first, axes, stores = snapshot.members[0], snapshot.axes, []
        buffer, loops = first.buffer, walk.around(first.access, first.loop.parent)
        needed = [*first.fixed, *(x for axis in axes for x in (axis.stride, axis.low, axis.high))]
        number = builder_for(self._model, first.loop.block, needed).number
        ranges = [(number(x.stride), number(x.low), number(x.high + 1)) for x in axes]
        sizes, clamped = build.dims(buffer), {x.dimension for x in axes if x.stride == ONE}

        def element(subscripts: list[ir.Value], indices: list[ir.Value]) -> list[ir.Value]:
            with first.access.location:
                stores.append(buffers.write(buffers.load(buffer, subscripts), copy, indices))
            return []

        def fill(depth: int, subscripts: list[ir.Value], indices: list[ir.Value]) -> None:
            if depth == len(axes):
                pairs = enumerate(zip(subscripts, sizes, strict=True))
                fits = build.all_of(build.cmpi("ult", *x) for k, x in pairs if k not in clamped)
                build.if_else(fits, lambda: element(subscripts, indices))
                return
            dimension, (stride, low, end) = axes[depth].dimension, ranges[depth]
            start, base = low, subscripts[dimension]
            end = build.arith("minsi", end, build.arith("addi", low, extents[depth]))
            if axes[depth].stride == ONE:
                start = build.arith("maxsi", start, build.arith("subi", 0, base))
                end = build.arith("minsi", end, build.arith("subi", sizes[dimension], base))

            def body(index: ir.Value) -> None:
                moved = list(subscripts)
                moved[dimension] = build.arith("addi", base, build.multiply(index, stride))
                fill(depth + 1, moved, [*indices, build.arith("subi", index, low)])

            loop = build.each(start, end, 1, body)
            if any(PARALLEL_MARK in x.attributes for x in loops):
                loop.attributes[PARALLEL_MARK] = ir.UnitAttr.get()

        fill(0, list(map(number, first.fixed)), place)
        return stores[0]


def _is_banded(axes: Sequence[Axis], scope: Scope, depth: int) -> bool:
    """Whether two axes move together, as on a diagonal, so that their box is mostly empty."""
    spans = {span.value.symbol: span for outer in scope.outwards() for span in outer.spans}

    def moving(symbol: Symbol) -> set[Symbol]:
        span = spans.get(symbol)
        return set(symbols_in(span.lower)) & set(symbols_in(span.upper)) if span else set()

    found = [x for axis in axes for x in post_order(symbols_in(axis.steps), moving)]
    inner = [x for x in found if x.depth > depth]
    return len(set(inner)) < len(inner)


def _by_stride(subscript: Polynomial, depth: int) -> dict[Polynomial, Polynomial]:
    """Return the index of each stride in a subscript, for what varies in more than `depth` scopes.

    The largest stride comes first. The index of a unit stride includes the invariant terms.
    """
    slopes: dict[Monomial, Polynomial] = {}
    for monomial, factor in subscript.terms.items():
        outer = tuple(x for x in monomial if x.depth <= depth)
        inner = monomial[len(outer) :]
        slopes[inner] = slopes.get(inner, ZERO) + Polynomial({outer: factor})
    invariant, indices = slopes.pop((), ZERO), dict[Polynomial, Polynomial]()
    for inner, slope in slopes.items():
        sign = 1 if slope.terms[max(slope.terms, key=len)] > 0 else -1
        indices[slope * sign] = indices.get(slope * sign, ZERO) + Polynomial({inner: sign})
    strides = sorted(indices, key=lambda x: (x == ONE, -costs.guess(x)))
    return {x: indices[x] + (invariant if x == ONE else 0) for x in strides}
