"""A contraction as trip counts and strides, and the loops and loads that its kernels are made of.

generic (i, p) { y[i] += x[2 * i + p] * w[p] }   =>   y: (1, 0)   x: (2, 1)   w: (0, 1)
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from mlir import ir

from enzyme_mlir.analysis.reductions import Step
from enzyme_mlir.codegen import simd
from enzyme_mlir.codegen.loops.linalg_loops import Access, Ivs, coefficients
from enzyme_mlir.ir import buffers, build, types, vectors, walk
from enzyme_mlir.ir.build import Extent
from enzyme_mlir.ir.linalg import Generic, Operand
from enzyme_mlir.ir.loops import keep_as_built

_USUAL_COUNT = 128
_USUAL_TAPS = 4


@dataclass(frozen=True)
class Contraction:
    counts: list[Extent]
    expected: list[int]
    """The trip counts, with a guess for each that is dynamic."""
    inputs: Mapping[ir.Value, Access]
    """Each under the argument of the body that stands for its element."""
    output: Access
    body: ir.Block

    @staticmethod
    def of(op: Generic) -> Contraction:
        inputs = {element: Access.of(x) for element, x in used_inputs(op).items()}
        counts = op.trip_counts(build.dim)
        return Contraction(counts, expected_counts(op), inputs, Access.of(op.outputs[0]), op.body)

    @property
    def loops(self) -> list[int]:
        """Those that may run more than once."""
        return [loop for loop, count in enumerate(self.counts) if not is_number(count, 1)]

    @property
    def parallel(self) -> list[int]:
        return [loop for loop in self.loops if self.output.depends_on([loop])]

    @property
    def reductions(self) -> list[int]:
        return [loop for loop in self.loops if not self.output.depends_on([loop])]

    def at(self, ivs: Ivs) -> Contraction:
        """Build one iteration of these loops."""
        inputs = {element: replace(x, offset=x.index(ivs)) for element, x in self.inputs.items()}
        counts = [1 if loop in ivs else count for loop, count in enumerate(self.counts)]
        output = replace(self.output, offset=self.output.index(ivs))
        return replace(self, counts=counts, inputs=inputs, output=output)

    def lanes(self, register_bits: int) -> int:
        widths = (simd.width(x.memory.type) for x in (*self.inputs.values(), self.output))
        return register_bits // max(widths)


def used_inputs(op: Generic) -> dict[ir.Value, Operand]:
    pairs = zip(op.arguments, op.inputs, strict=False)
    return {element: x for element, x in pairs if walk.is_used(element)}


def expected_counts(op: Generic) -> list[int]:
    """Of the loops in an index such as `i + p`, the inner ones are taken for a filter's taps."""
    guesses = [_USUAL_COUNT] * op.rank
    for operand in op.operands:
        for *factors, _ in coefficients(operand.map):
            for tap in np.flatnonzero(factors)[1:]:
                guesses[tap] = _USUAL_TAPS
    pairs = zip(op.static_trip_counts, guesses, strict=True)
    return [guess if count == types.DYNAMIC else count for count, guess in pairs]


def reorderable_steps(body: ir.Block) -> list[Step]:
    """Return the steps of one kind by which a body takes in terms, if any order of them will do."""
    total, end, steps = body.arguments[len(body.arguments) - 1], walk.terminator(body), list[Step]()
    while (users := walk.users(total)) != [end]:
        step = Step.of(users[0], total) if len(users) == 1 else None
        if step is None or not step.is_reorderable or any(x.kind != step.kind for x in steps):
            return []
        steps.append(step)
        total = step.op.result
    return steps


def is_number(extent: Extent, number: int) -> bool:
    return isinstance(extent, int) and extent == number


def ceil_divide(a: Extent, b: Extent) -> Extent:
    if isinstance(a, int) and isinstance(b, int):
        return -(-a // b)
    return a if is_number(b, 1) else build.arith("divui", build.add(a, build.add(b, -1)), b)


def least(a: Extent, b: Extent) -> Extent:
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else build.arith("minsi", a, b)


def greatest(a: Extent, b: Extent) -> Extent:
    return max(a, b) if isinstance(a, int) and isinstance(b, int) else build.arith("maxsi", a, b)


def fold(
    first: Extent,
    end: Extent,
    step: Extent,
    inits: Sequence[ir.Value],
    body: Callable[[ir.Value, list[ir.Value]], Sequence[ir.Value]],
) -> list[ir.Value]:
    """Build a loop with carries that LLVM leaves as it is."""
    keep_as_built(loop := build.for_loop(first, end, inits, body, step))
    return list(loop.results)


def each(first: Extent, end: Extent, step: Extent, body: Callable[[ir.Value], object]) -> None:
    keep_as_built(build.each(first, end, step, body))


def each_point(counts: Mapping[int, Extent], body: Callable[[Ivs], object], at: Ivs) -> None:
    """Build a nest of the loops in `counts`, within those in `at`."""
    if not counts:
        body(at)
        return
    (loop, count), *inner = counts.items()
    each(0, count, 1, lambda iv: each_point(dict(inner), body, {**at, loop: iv}))


def first_lanes(count: Extent, length: int) -> ir.Value:
    type_ = simd.flat_vector(length, types.integer(1))
    return build.value("vector.create_mask", [build.index(count)], type_)


def load(
    memory: ir.Value, index: Extent, stride: Extent, length: int, mask: ir.Value | None = None
) -> ir.Value:
    """Build a vector of the elements at `stride` from `index` on. No masked lane is read."""
    if length == 1 or is_number(stride, 0):
        return simd.splat(buffers.load(memory, [index]), length)
    if is_number(stride, 1) and mask is None:
        return simd.load(memory, [index], length)
    unused = build.constant(0, simd.flat_vector(length, types.element(memory.type)))
    mask = first_lanes(length, length) if mask is None else mask
    if is_number(stride, 2):
        spread = np.where(np.arange(2 * length) % 2, length, np.arange(2 * length) // 2)
        masks = (vectors.pick(mask, x, first_lanes(0, length)) for x in np.split(spread, 2))
        low, high = (
            load(memory, build.add(index, k * length), 1, length, x) for k, x in enumerate(masks)
        )
        return vectors.pick(low, np.arange(0, 2 * length, 2), high)
    place, rest = [memory, build.index(index)], [mask, unused]
    if is_number(stride, 1):
        return build.value("vector.maskedload", [*place, *rest], unused.type)
    strides = simd.splat(build.index(stride), length)
    offsets = build.arith("muli", simd.index_vector(np.arange(length)), strides)
    return build.value("vector.gather", [*place, offsets, *rest], unused.type)


def store(vector: ir.Value, memory: ir.Value, index: Extent, mask: ir.Value | None = None) -> None:
    if mask is None:
        simd.store(vector, memory, [index])
    else:
        build.op("vector.maskedstore", [memory, build.index(index), mask, vector])
