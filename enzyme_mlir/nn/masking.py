"""Dropout. The mask is primal data, so all lanes and the reverse pass share it."""

from __future__ import annotations

import math
from collections.abc import Sequence

from enzyme_mlir.nn import options
from enzyme_mlir.nn.kernel import Kernel, kernel_of
from enzyme_mlir.nn.options import Extents
from enzyme_mlir.nn.writer import Buffer, Function, Index, Scalar

# The constants of the SplitMix64 generator: its increment, and the rounds of its mixing function.
_INCREMENT = 0x9E3779B97F4A7C15
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
_LAST_SHIFT = 31
_BITS = 53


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
    output, source = Buffer("%y", shape, dtype), Buffer("%x", shape, dtype)
    seed = Scalar("%seed", "i64")
    f = Function(options.function_name(name), [output, source, seed], is_public=True)
    extents = f.extents(source)
    f.require_equal(f.extents(output), extents, "y and x have different shapes")
    f.require_apart(output, source, or_same=True)
    if p == 1:
        f.fill(output, 0)
    elif p == 0:
        with f.loops(extents, parallel=1) as place:
            f.store(f.load(source, place), output, place)
    else:
        with f.scratch([extents[axis] for axis in varying], "i1") as mask:
            _draw(f, mask, seed.name, p)
            with f.loops(extents, parallel=1) as place:
                keeps = f.load(mask, [place[axis] for axis in varying])
                kept = f.apply("arith.mulf", dtype, f.load(source, place), f.constant(scale, dtype))
                f.store(
                    f.apply("arith.select", dtype, keeps, kept, f.constant(0, dtype)), output, place
                )
    return kernel_of(shape, f)


def _varying_axes(axes: Sequence[int] | None, rank: int) -> list[int]:
    if axes is None:
        return list(range(rank))
    if not options.is_sequence(axes):
        raise options.refusal("axes", "a sequence of axes", axes)
    found = sorted(options.integer("axes", axis, 0) for axis in axes)
    if len(set(found)) != len(found) or any(axis >= rank for axis in found):
        raise options.refusal("axes", f"distinct axes of 'x', which has {rank}", axes)
    return found


def _draw(f: Function, mask: Buffer, seed: str, p: float) -> None:
    """Set element `i` of `mask` from number `i` of a stream that starts at the mixed seed."""
    start, extents = _mix(f, seed), f.extents(mask)
    with f.loops(extents, parallel=1) as place:
        number: Index = 0
        for extent, index in zip(extents, place, strict=True):
            number = f.on_indices("arith.addi", f.on_indices("arith.muli", number, extent), index)
        steps = f.convert("arith.index_cast", f.on_indices("arith.addi", number, 1), "index", "i64")
        state = f.apply("arith.addi", "i64", start, _with(f, "muli", steps, _INCREMENT))
        draw = _with(f, "shrui", _mix(f, state), 64 - _BITS)
        f.store(_with(f, "cmpi ugt,", draw, math.floor(p * 2**_BITS)), mask, place)


def _with(f: Function, op: str, value: str, constant: int) -> str:
    return f.apply(f"arith.{op}", "i64", value, f.constant(constant, "i64"))


def _mix(f: Function, state: str) -> str:
    def folded(value: str, shift: int) -> str:
        return f.apply("arith.xori", "i64", value, _with(f, "shrui", value, shift))

    for shift, factor in _ROUNDS:
        state = _with(f, "muli", folded(state, shift), factor)
    return folded(state, _LAST_SHIFT)
