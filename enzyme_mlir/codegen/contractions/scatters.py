"""Contractions that add to sliding windows of their output, as the adjoint of a convolution does.

                                         padded = dy, between zeros
    dx[i + p] += w[p] * dy[i]     =>     dx[u] += w[p] * padded[u - p]

Each element is then one sum, which a tile can hold. With a stride, as in `dx[2 * i + p]`, the taps
`p` fall into classes, each of which reaches every other element and is a contraction of its own.

The zeros must add nothing, which they would against an infinite `w`. So the plain loops remain for
that case, and for one in which the padding would be most of the work.

Where that work is seen to be large, as in a small image with many channels, each tap gets a pass
over the output instead.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, pairwise
from typing import NamedTuple

from mlir import ir

from enzyme_mlir.analysis.calls import Symbols
from enzyme_mlir.analysis.reductions import SUM
from enzyme_mlir.codegen import simd
from enzyme_mlir.codegen.contractions.contraction import (
    Contraction,
    expected_counts,
    reorderable_steps,
    used_inputs,
)
from enzyme_mlir.codegen.contractions.kernel_ops import (
    ceil_divide,
    each,
    each_point,
    first_lanes,
    fold,
    fold_points,
    greatest,
    is_number,
    least,
    load,
    store,
)
from enzyme_mlir.codegen.contractions.tile_body import TileBody
from enzyme_mlir.codegen.loops.linalg_loops import Access, Ivs, coefficients
from enzyme_mlir.codegen.parallel import tasks
from enzyme_mlir.codegen.target import Target
from enzyme_mlir.ir import buffers, build, remarks, vectors, walk
from enzyme_mlir.ir.build import Extent, add, multiply
from enzyme_mlir.ir.linalg import Generic

_MAX_WASTE = 8
"""How many times the work the padding may make it."""
_TERMS_PER_PASS = 24
"""To fetch an element of the output and put it back takes as long as so many terms."""


class Window(NamedTuple):
    """An index `s * position + d * tap`. Adding `classes` to the tap is as adding `shift` to the
    position, which is negative if `d` is."""

    position: int
    tap: int
    classes: int
    shift: int

    def reach(self, taps: int) -> int:
        """Return how many positions so many taps add."""
        return (taps - 1) // self.classes * abs(self.shift)


def windows_of(op: Generic) -> list[Window] | None:
    """Return the windows of the output, if `build_windows` can take them."""
    (output,), counts, steps = op.outputs, op.static_trip_counts, reorderable_steps(op.body)
    if not steps or not all(x.kind is SUM and walk.has_fastmath(x.op, "nsz") for x in steps):
        return None
    rows = [row[:-1] for row in coefficients(output.map)]
    axes = [{k: x for k, x in enumerate(row) if x and counts[k] != 1} for row in rows]
    loops, pairs = list(chain(*axes)), [list(axis.items()) for axis in axes if len(axis) > 1]
    if not pairs or any(len(pair) > 2 for pair in pairs) or len(set(loops)) < len(loops):
        return None
    expected, inputs, choices = expected_counts(op), used_inputs(op).values(), []
    for order in (1, -1):
        windows = [
            Window(position, tap, abs(s) // math.gcd(s, d), d * s // abs(s) // math.gcd(s, d))
            for (position, s), (tap, d) in (pair[::order] for pair in pairs)
        ]
        sliding = [x for x in inputs if any(x.depends_on(w.position) for w in windows)]
        if sliding and all(
            None not in x.loops
            and all(w.position in x.axes and w.tap not in x.axes for w in windows)
            for x in sliding
        ):
            choices.append(windows)
    return min(choices, key=lambda x: math.prod(expected[w.tap] for w in x), default=None)


def build_windows(
    generic: Generic,
    windows: Sequence[Window],
    symbols: Symbols,
    target: Target,
    kernel: Callable[[Contraction], None],
) -> None:
    """Build what `generic` does, with a `kernel` in which no two iterations share an element."""
    op = Contraction.of(generic)
    waste = math.prod(w.reach(op.expected[w.tap]) / op.expected[w.position] + 1 for w in windows)
    if (waste - 1) * math.prod(op.expected[loop] for loop in op.reductions) > _TERMS_PER_PASS:
        return each_point(op.counts_of(w.tap for w in windows), lambda at: kernel(op.at(at)))
    inputs = used_inputs(generic).items()
    sliding = {x: list(y.axes) for x, y in inputs if windows[0].position in y.axes}
    gather = _Gather(op, windows, sliding, target, kernel)

    def tiled() -> list[ir.Value]:
        gather.build(generic.op, symbols)
        return []

    def plain() -> list[ir.Value]:
        generic.op.clone().operation.location = remarks.scaffolding(generic.op)
        return []

    positions = [w.position for w in windows]
    given, reached = (build.product(x[k] for k in positions) for x in (op.counts, gather.counts))
    # With fewer positions the windows leave gaps, which may be another thread's elements.
    tests = [build.cmpi("sge", op.counts[w.position], abs(w.shift)) for w in windows]
    tests += [build.cmpi("sgt", op.counts[w.tap], 0) for w in windows]
    tests += [build.cmpi("sle", reached, multiply(given, _MAX_WASTE))]
    tests += [_zeros_add_nothing(op, list(sliding), op.lanes(target.vector_bits))]
    build.if_else(build.all_of(tests), tiled, plain)


class _Gather:
    """Takes a band of the output at a time, so that the padded copies stay in the cache."""

    def __init__(
        self,
        op: Contraction,
        windows: Sequence[Window],
        sliding: Mapping[ir.Value, list[int]],
        target: Target,
        kernel: Callable[[Contraction], None],
    ) -> None:
        self.op, self.windows, self.sliding, self.kernel = op, windows, sliding, kernel
        self.lanes = op.lanes(target.vector_bits)
        self.margins: list[Extent] = [0] * len(op.counts)
        for w in windows:
            taps = ceil_divide(op.counts[w.tap], w.classes)
            self.margins[w.position] = multiply(add(taps, -1), abs(w.shift))
        self.counts = list(map(add, op.counts, self.margins))
        (element, loops), *_ = sliding.items()
        self.cut = next(loop for loop in loops if loop in op.parallel)
        """The loop that is cut into bands."""
        layer = build.product(self.counts[loop] for loop in loops if loop != self.cut)
        room = target.second_level_bytes // 4 // (simd.width(element.type) // 8)
        fewest = multiply(self.margins[self.cut], _MAX_WASTE)
        self.band = greatest(ceil_divide(room, greatest(layer, 1)), fewest)
        self.band = least(self.band, greatest(self.counts[self.cut], 1))
        self.bands = ceil_divide(self.counts[self.cut], self.band)

    def build(self, origin: ir.Operation, symbols: Symbols) -> None:
        others = (self.counts[loop] for loop in self.op.loops if loop != self.cut)

        def band(number: ir.Value) -> None:
            first = multiply(number, self.band)
            padded = {x: self._pad(x, first) for x in self.sliding}
            classes = {w.tap: w.classes for w in self.windows if w.classes > 1}
            each_point(classes, partial(self._one_class, padded, first))
            for copy in padded.values():
                buffers.free(copy.memory)

        points = ceil_divide(build.product([self.band, *others]), self.lanes)
        tasks.share(origin, symbols, self.bands, points, partial(each, step=1, body=band))

    def _one_class(self, padded: Mapping[ir.Value, Access], first: Extent, taps: Ivs) -> None:
        """Build the kernel for the band from `first` on, and the classes that begin at `taps`."""
        op = self.op
        counts, expected, corner = list(op.counts), list(op.expected), dict[int, Extent](taps)
        for w in self.windows:
            if w.tap in taps:
                left = build.arith("subi", counts[w.tap], taps[w.tap])
                counts[w.tap] = ceil_divide(left, w.classes)
            reach = multiply(add(counts[w.tap], -1), abs(w.shift))
            counts[w.position] = add(counts[w.position], reach)
            corner[w.position] = multiply(reach, -1) if w.shift < 0 else 0
            expected[w.position] += w.reach(expected[w.tap])
            expected[w.tap] = -(-expected[w.tap] // w.classes)
        if not is_number(self.bands, 1):
            counts[self.cut] = least(build.arith("subi", counts[self.cut], first), self.band)
            expected[self.cut] = self.band if isinstance(self.band, int) else expected[self.cut]
            corner[self.cut] = add(corner.get(self.cut, 0), first)

        def moved(operand: Access) -> Access:
            strides = list(operand.strides)
            for w in self.windows:
                back = multiply(strides[w.position], -w.shift)
                on = multiply(strides[w.tap], w.classes)
                strides[w.tap] = 0 if operand is op.output else add(on, back)
            return Access(operand.memory, operand.index(corner), strides)

        inputs = {element: moved(x) for element, x in {**op.inputs, **padded}.items()}
        has_work = build.all_of(build.cmpi("sgt", counts[loop], 0) for loop in (self.cut, *taps))
        with build.at_start(walk.body(build.if_else(has_work, list))):
            output = moved(op.output)
            self.kernel(replace(op, counts=counts, expected=expected, inputs=inputs, output=output))

    def _pad(self, element: ir.Value, first: Extent) -> Access:
        """Build a row-major copy of what a band reads of an input, with zeros beyond its ends."""
        source, lanes, given = self.op.inputs[element], self.lanes, self.op.counts
        *outer, inner = loops = sorted(self.sliding[element], key=lambda k: source.has_stride(k, 1))
        firsts, counts = {self.cut: first}, {**dict(enumerate(self.counts)), self.cut: self.band}
        starts = {k: add(firsts.get(k, 0), multiply(self.margins[k], -1)) for k in loops}
        extents = {k: add(counts[k], self.margins[k]) for k in loops}
        strides: list[Extent] = [0] * len(given)
        total: Extent = 1
        for loop in reversed(loops):
            strides[loop], total = total, multiply(total, extents[loop])
        copy = Access(buffers.allocate([total], element.type), 0, strides)
        zeros = build.constant(0, simd.flat_vector(lanes, element.type))
        low = greatest(multiply(starts[inner], -1), 0)
        high = least(build.arith("subi", given[inner], starts[inner]), extents[inner])

        def row(at: Ivs) -> None:
            there = {loop: add(iv, starts[loop]) for loop, iv in at.items()}
            is_given = build.all_of(build.cmpi("ult", x, given[loop]) for loop, x in there.items())
            end = build.select(is_given, build.index(high), build.index(low))

            def write(stop: Extent, is_read: bool, iv: ir.Value) -> None:
                mask, vector = first_lanes(build.arith("subi", stop, iv), lanes), zeros
                if is_read:
                    index = source.index({**there, inner: add(iv, starts[inner])})
                    vector = load(source.memory, index, source.strides[inner], lanes, mask)
                store(vector, copy.memory, copy.index({**at, inner: iv}), mask)

            for start, stop in pairwise([0, low, end, extents[inner]]):
                each(start, stop, lanes, partial(write, stop, stop is end))

        each_point({loop: extents[loop] for loop in outer}, row)
        return replace(copy, offset=copy.index({k: multiply(x, -1) for k, x in starts.items()}))


def _zeros_add_nothing(op: Contraction, sliding: Sequence[ir.Value], lanes: int) -> ir.Value:
    """Build whether every term is zero where the `sliding` inputs are."""
    fixed = {element: x for element, x in op.inputs.items() if element not in sliding}
    loops = [loop for loop in op.loops if any(x.depends_on([loop]) for x in fixed.values())]
    loops.sort(key=lambda loop: any(x.has_stride(loop, 1) for x in fixed.values()))
    body, length = TileBody(op.body, {}), op.counts[loops[-1]] if loops else 1

    def vector(at: Ivs, iv: ir.Value, found: list[ir.Value]) -> list[ir.Value]:
        mask = first_lanes(build.arith("subi", length, iv), lanes)

        def source(value: ir.Value, *_: int) -> ir.Value | None:
            if (x := fixed.get(value)) is not None:
                stride = x.strides[loops[-1]] if loops else 0
                return load(x.memory, add(x.index(at), multiply(iv, stride)), stride, lanes, mask)
            is_zero = value == body.total or value in sliding
            return build.constant(0, simd.flat_vector(lanes, value.type)) if is_zero else None

        term = body.evaluator(source, lanes)(body.result, 0, 0)
        adds = build.arith("andi", build.cmpf("une", term, build.constant(0, term.type)), mask)
        return [build.arith("ori", found[0], adds)]

    def row(at: Ivs, found: list[ir.Value]) -> list[ir.Value]:
        return fold(0, length, lanes, found, partial(vector, at))

    (found,) = fold_points(op.counts_of(loops[:-1]), [first_lanes(0, lanes)], row, {})
    return build.cmpi("eq", vectors.reduce("or", found), 0)
