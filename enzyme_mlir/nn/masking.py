"""Dropout. The mask is primal data, so all lanes and the reverse pass share it."""

from __future__ import annotations

import math
from collections.abc import Sequence

from mlir import ir

from enzyme_mlir.autodiff.assertions import same_extents
from enzyme_mlir.ir import buffers, build, types
from enzyme_mlir.nn import kernel, options
from enzyme_mlir.nn.bodies import arithmetic, copy, linear_index, loops, store
from enzyme_mlir.nn.kernel import Kernel, buffer_type
from enzyme_mlir.nn.options import Extents

# The constants of the SplitMix64 generator: its increment, and the rounds of its mixing function.
_INCREMENT = 0x9E3779B97F4A7C15
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
_LAST_SHIFT = 31
_BITS = 53


@kernel.new_module()
def dropout(
    name: str, x: Extents, p: float, *, dtype: str = "f32", axes: Sequence[int] | None = None
) -> Kernel:
    """Emit `name(y, x, seed)`, which sets `y` to 0 with probability `p`, or else `x / (1 - p)`.

    The mask varies along `axes`, by default all, and is broadcast along the rest.
    """
    shape, dtype = options.shape("x", x), options.choice("dtype", dtype, options.FLOATS)
    if not 0 <= (p := options.number("p", p, dtype)) <= 1:
        raise options.refusal("p", "between 0 and 1", p)
    scale = options.number("1 / (1 - p)", 1 / (1 - p) if p < 1 else 0, dtype)
    varying = _varying_axes(axes, len(shape))
    kinds = {"y": (type_ := buffer_type(shape, dtype)), "x": type_, "seed": types.integer(64)}
    with kernel.entry(name, kinds, in_place=True) as (output, source, seed):
        extents = build.dims(source)
        same_extents(build.dims(output), extents, "y and x have different shapes")
        if p == 1:
            buffers.clear(output)
        elif p == 0:
            copy(source, output)
        else:
            mask = buffers.allocate([extents[axis] for axis in varying], types.integer(1))
            _draw(mask, seed, p)
            with loops(extents, parallel=1) as at:
                keeps = buffers.load(mask, [at[axis] for axis in varying])
                kept = arithmetic("mulf", buffers.load(source, at), scale)
                store(build.select(keeps, kept, build.constant(0, kept.type)), output, at)
    return kernel.finish()


def _varying_axes(axes: Sequence[int] | None, rank: int) -> list[int]:
    if axes is None:
        return list(range(rank))
    if not options.is_sequence(axes):
        raise options.refusal("axes", "a sequence of axes", axes)
    found = sorted(options.integer("axes", axis, 0) for axis in axes)
    if len(set(found)) != len(found) or any(axis >= rank for axis in found):
        raise options.refusal("axes", f"distinct axes of 'x', which has {rank}", axes)
    return found


def _draw(mask: ir.Value, seed: ir.Value, p: float) -> None:
    """Set element `i` of `mask` from number `i` of a stream that starts at the mixed seed."""
    start, extents = _mix(seed), build.dims(mask)
    with loops(extents, parallel=1) as at:
        steps = build.cast_integer(build.arith("addi", linear_index(at, extents), 1), seed.type)
        state = build.arith("addi", start, _times(steps, _INCREMENT))
        draw = build.arith("shrui", _mix(state), 64 - _BITS)
        threshold = build.constant(math.floor(p * 2**_BITS), seed.type)
        buffers.write(build.cmpi("ugt", draw, threshold), mask, at)


def _times(value: ir.Value, unsigned: int) -> ir.Value:
    return build.arith("muli", value, unsigned - (unsigned >> 63 << 64))


def _mix(state: ir.Value) -> ir.Value:
    def folded(value: ir.Value, shift: int) -> ir.Value:
        return build.arith("xori", value, build.arith("shrui", value, shift))

    for shift, factor in _ROUNDS:
        state = _times(folded(state, shift), factor)
    return folded(state, _LAST_SHIFT)
