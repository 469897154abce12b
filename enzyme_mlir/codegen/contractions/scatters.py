"""Contractions that add to sliding windows of their output, as the adjoint of a convolution does.

                                         padded = dy, between zeros
    dx[i + p] += w[p] * dy[i]     =>     dx[u] += w[p] * padded[u - p]

Each element is then one sum, which a tile can hold. With a stride, as in `dx[2 * i + p]`, the taps
`p` fall into classes, each of which reaches every other element and is a contraction of its own.

The zeros must add nothing, which they would against an infinite `w`. So the plain loops remain for
that case, and for one in which the padding would be most of the work.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from mlir import ir

from enzyme_mlir.analysis.calls import Symbols
from enzyme_mlir.analysis.reductions import SUM
from enzyme_mlir.codegen import simd
from enzyme_mlir.codegen.contractions.contraction import (
    Contraction,
    ceil_divide,
    each,
    each_point,
    expected_counts,
    first_lanes,
    fold,
    load,
    reorderable_steps,
    store,
    used_inputs,
)
from enzyme_mlir.codegen.contractions.tile_body import TileBody
from enzyme_mlir.codegen.loops.linalg_loops import Access, Ivs, coefficients
from enzyme_mlir.codegen.parallel import tasks
from enzyme_mlir.codegen.target import Target
from enzyme_mlir.ir import buffers, build, remarks, types, vectors, walk
from enzyme_mlir.ir.build import Extent, add, multiply
from enzyme_mlir.ir.linalg import Generic

_MAX_WASTE = 8


class Window(NamedTuple):
    """An index `s * position + d * tap`. Adding `classes` to the tap is as adding `shift` to the
    position, which is negative if `d` is."""

    position: int
    tap: int
    classes: int
    shift: int


def windows_of(op: Generic) -> list[Window] | None:
    """Return the windows of the output, if `gather` can take them."""
    (output,), counts, steps = op.outputs, op.static_trip_counts, reorderable_steps(op.body)
    if not steps or not all(x.kind is SUM and walk.has_fastmath(x.op, "nsz") for x in steps):
        return None
    rows = [row[:-1] for row in coefficients(output.map)]
    axes = [{k: x for k, x in enumerate(row) if x and counts[k] != 1} for row in rows]
    loops, pairs = list(chain(*axes)), [list(axis.items()) for axis in axes if len(axis) > 1]
    if not pairs or any(len(pair) > 2 for pair in pairs) or len(set(loops)) < len(loops):
        return None
    expected, choices = expected_counts(op), []
    for order in (1, -1):
        windows = [
            Window(position, tap, abs(s) // math.gcd(s, d), d * s // abs(s) // math.gcd(s, d))
            for (position, s), (tap, d) in (pair[::order] for pair in pairs)
        ]
        sliding = [
            x for x in used_inputs(op).values() if any(x.depends_on(w.position) for w in windows)
        ]
        if sliding and all(
            None not in x.loops
            and all(w.position in x.axes and w.tap not in x.axes for w in windows)
            for x in sliding
        ):
            choices.append(windows)
    return min(choices, key=lambda x: math.prod(expected[w.tap] for w in x), default=None)


def gather(
    generic: Generic,
    windows: Sequence[Window],
    symbols: Symbols,
    target: Target,
    kernel: Callable[[Contraction], None],
) -> None:
    """Build what `generic` does, with a `kernel` in which no two iterations share an element."""
    op = Contraction.of(generic)
    margins = {
        w.position: multiply(add(ceil_divide(op.counts[w.tap], w.classes), -1), abs(w.shift))
        for w in windows
    }
    sliding = {x: y for x, y in used_inputs(generic).items() if windows[0].position in y.axes}
    lanes = op.lanes(target.vector_bits)

    def tiled() -> list[ir.Value]:
        padded = {}
        for element, operand in sliding.items():
            source = op.inputs[element]
            loops = sorted(operand.axes, key=lambda loop: source.has_stride(loop, 1))
            counts = {loop: op.counts[loop] for loop in loops}
            padded[element] = _pad(generic.op, symbols, source, counts, margins, lanes)
        whole = replace(op, inputs={**op.inputs, **padded})
        classes = {w.tap: w.classes for w in windows if w.classes > 1}
        each_point(classes, lambda at: _one_class(whole, windows, at, kernel), {})
        for copy in padded.values():
            buffers.free(copy.memory)
        return []

    def plain() -> list[ir.Value]:
        generic.op.clone().operation.location = remarks.scaffolding(generic.op)
        return []

    given = build.product(op.counts[loop] for loop in margins)
    reached = build.product(add(op.counts[loop], margin) for loop, margin in margins.items())
    tests = [build.cmpi("sgt", op.counts[loop], 0) for w in windows for loop in (w.position, w.tap)]
    tests += [build.cmpi("sle", reached, multiply(given, _MAX_WASTE))]
    tests += [_zeros_add_nothing(op, list(sliding), lanes)]
    build.if_else(build.all_of(tests), tiled, plain)


def _one_class(
    op: Contraction, windows: Sequence[Window], firsts: Ivs, kernel: Callable[[Contraction], None]
) -> None:
    """Build the kernel for the taps whose class begins at `firsts`."""
    counts, expected, corner = list(op.counts), list(op.expected), dict(firsts)
    for w in windows:
        if w.tap in firsts:
            left = build.arith("subi", counts[w.tap], firsts[w.tap])
            counts[w.tap] = ceil_divide(left, w.classes)
            expected[w.tap] = -(-expected[w.tap] // w.classes)
        reach = multiply(add(counts[w.tap], -1), abs(w.shift))
        counts[w.position] = add(counts[w.position], reach)
        expected[w.position] += (expected[w.tap] - 1) * abs(w.shift)
        if w.shift < 0:
            corner[w.position] = build.index(multiply(reach, -1))

    def moved(operand: Access) -> Access:
        strides = list(operand.strides)
        for w in windows:
            back = multiply(strides[w.position], -w.shift)
            on = multiply(strides[w.tap], w.classes)
            strides[w.tap] = 0 if operand is op.output else add(on, back)
        return Access(operand.memory, operand.index(corner), strides)

    inputs = {element: moved(x) for element, x in op.inputs.items()}
    part = Contraction(counts, expected, inputs, moved(op.output), op.body)
    has_taps = build.all_of(build.cmpi("sgt", counts[tap], 0) for tap in firsts)
    with build.at_start(walk.body(build.if_else(has_taps, list))):
        kernel(part)


def _pad(
    origin: ir.Operation,
    symbols: Symbols,
    source: Access,
    counts: dict[int, Extent],
    margins: dict[int, Extent],
    lanes: int,
) -> Access:
    """Build a row-major copy of an input, with `margins` of zeros at both ends of some loops."""
    extents = {loop: add(n, multiply(margins.get(loop, 0), 2)) for loop, n in counts.items()}
    strides: list[Extent] = [0] * len(source.strides)
    size: Extent = 1
    for loop in reversed(extents):
        strides[loop], size = size, multiply(size, extents[loop])
    element = types.element(source.memory.type)
    copy = Access(buffers.allocate([size], element), 0, strides)
    *outer, inner = extents

    def row(at: Ivs) -> None:
        start, given = (
            copy.index(at),
            {k: build.arith("subi", at[k], margins.get(k, 0)) for k in at},
        )
        is_given = build.all_of(build.cmpi("ult", given[k], counts[k]) for k in at if k in margins)
        count = build.select(is_given, build.index(counts[inner]), build.index(0))

        def write(first: Extent, end: Extent, shift: Extent, vector: _Vector) -> None:
            def step(iv: ir.Value) -> None:
                mask = first_lanes(build.arith("subi", end, iv), lanes)
                store(vector(iv, mask), copy.memory, add(add(start, shift), iv), mask)

            each(first, end, lanes, step)

        def read(iv: ir.Value, mask: ir.Value) -> ir.Value:
            index = source.index({**given, inner: iv})
            return load(source.memory, index, source.strides[inner], lanes, mask)

        zeros = build.constant(0, simd.flat_vector(lanes, element))
        write(0 if inner in margins else count, extents[inner], 0, lambda *_: zeros)
        write(0, count, margins.get(inner, 0), read)

    def chunk(start: Extent, stop: Extent) -> None:
        rest = {loop: extents[loop] for loop in outer[1:]}
        each(start, stop, 1, lambda iv: each_point(rest, row, {outer[0]: iv}))

    if outer:
        tasks.share(origin, symbols, extents[outer[0]], strides[outer[0]], chunk)
    else:
        row({})
    return replace(copy, offset=copy.index({k: build.index(x) for k, x in margins.items()}))


_Vector = Callable[[ir.Value, ir.Value], ir.Value]


def _zeros_add_nothing(op: Contraction, sliding: Sequence[ir.Value], lanes: int) -> ir.Value:
    """Build whether every term is zero where the `sliding` inputs are."""
    fixed = {element: x for element, x in op.inputs.items() if element not in sliding}
    loops = [loop for loop in op.loops if any(x.depends_on([loop]) for x in fixed.values())]
    loops.sort(key=lambda loop: any(x.has_stride(loop, 1) for x in fixed.values()))
    body = TileBody(op.body, {})

    def level(rest: list[int], at: Ivs, found: list[ir.Value]) -> list[ir.Value]:
        if rest:
            inside = lambda iv, x: level(rest[1:], {**at, rest[0]: iv}, x)  # noqa: E731
            return fold(0, op.counts[rest[0]], 1 if rest[1:] else lanes, found, inside)
        last = loops[-1] if loops else None
        mask = first_lanes(
            1 if last is None else build.arith("subi", op.counts[last], at[last]), lanes
        )

        def source(value: ir.Value, *_: int) -> ir.Value | None:
            if (x := fixed.get(value)) is not None:
                return load(
                    x.memory, x.index(at), 0 if last is None else x.strides[last], lanes, mask
                )
            is_zero = value == body.total or value in sliding
            return build.constant(0, simd.flat_vector(lanes, value.type)) if is_zero else None

        term = body.evaluator(source, lanes)(body.result, 0, 0)
        adds = build.arith("andi", build.cmpf("une", term, build.constant(0, term.type)), mask)
        return [build.arith("ori", found[0], adds)]

    (found,) = level(loops, {}, [first_lanes(0, lanes)])
    return build.cmpi("eq", vectors.reduce("or", found), 0)
