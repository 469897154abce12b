"""What the kernels are made of: arithmetic on extents, loops, and vectors under masks.

load(m, i, 2, 4)    =>    two masked loads, and a shuffle to (m[i], m[i + 2], m[i + 4], m[i + 6])
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from mlir import ir

from enzyme_mlir.codegen import simd
from enzyme_mlir.codegen.loops.linalg_loops import Ivs
from enzyme_mlir.ir import buffers, build, types, vectors
from enzyme_mlir.ir.build import Extent
from enzyme_mlir.ir.loops import keep_as_built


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


def fold_points(
    counts: Mapping[int, Extent],
    inits: Sequence[ir.Value],
    body: Callable[[Ivs, list[ir.Value]], Sequence[ir.Value]],
    at: Ivs,
) -> list[ir.Value]:
    """Build a nest of the loops in `counts`, within those in `at`."""
    if not counts:
        return list(body(at, list(inits)))
    (loop, count), *inner = counts.items()
    return fold(0, count, 1, inits, lambda k, x: fold_points(dict(inner), x, body, {**at, loop: k}))


def each_point(counts: Mapping[int, Extent], body: Callable[[Ivs], object]) -> None:
    def point(at: Ivs, _: list[ir.Value]) -> list[ir.Value]:
        body(at)
        return []

    fold_points(counts, [], point, {})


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
