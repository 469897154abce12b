"""The formats of floats, and conversions between them in integer arithmetic."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

from mlir import ir

from enzyme_mlir.ir import build, types

CONSTRAINED_TRUNCATION = "llvm.intr.experimental.constrained.fptrunc"


class Rounding(IntEnum):
    """The rounding modes, as `arith` numbers them."""

    TO_NEAREST_EVEN = 0
    DOWNWARD = 1
    UPWARD = 2
    TOWARD_ZERO = 3
    TO_NEAREST_AWAY = 4


_LLVM_ROUNDINGS = {
    0: Rounding.TOWARD_ZERO,
    2: Rounding.UPWARD,
    3: Rounding.DOWNWARD,
    4: Rounding.TO_NEAREST_AWAY,
}
"""LLVM's other two are the default and the mode of the environment, which nothing here changes."""


class Format(NamedTuple):
    """The bits in the fields of a float that is laid out as in IEEE 754."""

    exponent: int
    fraction: int

    @property
    def bias(self) -> int:
        return (1 << self.exponent - 1) - 1

    @property
    def infinity(self) -> int:
        return (1 << self.exponent) - 1 << self.fraction


_X87 = Format(15, 63)
"""Between its fields it also stores the leading bit of the significand."""
_FORMATS = {
    "f8E3M4": Format(3, 4),
    "f8E4M3": Format(4, 3),
    "f8E5M2": Format(5, 2),
    "f16": Format(5, 10),
    "bf16": Format(8, 7),
    "f32": Format(8, 23),
    "f64": Format(11, 52),
    "f80": _X87,
    "f128": Format(15, 112),
}


def is_half(type_: ir.Type) -> bool:
    """Whether this is `f16` or `bf16`, or a vector, tensor or buffer of one."""
    return isinstance(types.element_or_self(type_), (ir.F16Type, ir.BF16Type))


def halves_in(op: ir.Operation) -> set[str]:
    """Return which of "f16" and "bf16" `op` may hold. Printing is much quicker than a walk."""
    text = str(op.get_asm(large_elements_limit=0, use_local_scope=True, assume_verified=True))
    counts = {"bf16": text.count("bf16"), "f16": text.count("f16") - text.count("bf16")}
    return {name for name, count in counts.items() if count}


def width(type_: ir.Type) -> int:
    return ir.FloatType(types.element_or_self(type_)).width


def convert(name: str, value: ir.Value, element: ir.Type) -> ir.Value:
    """Build the cast `arith.<name>` to `element`, unless `value` holds that already."""
    type_ = types.with_element(value.type, element)
    return value if type_ == value.type else build.value(f"arith.{name}", [value], type_)


def resize(value: ir.Value, element: ir.Type) -> ir.Value:
    """Convert floats to any other type of float."""
    if types.element_or_self(value.type) == element:
        return value
    if width(value.type) == width(element):
        value = convert("extf", value, ir.F32Type.get())
    return convert("extf" if width(value.type) < width(element) else "truncf", value, element)


def rounding_of(op: ir.Operation) -> Rounding:
    """Return the rounding mode of a truncation of `arith` or `llvm`."""
    if "roundingmode" not in op.attributes:
        return Rounding.TO_NEAREST_EVEN
    number = ir.IntegerAttr(op.attributes["roundingmode"]).value
    if op.name == CONSTRAINED_TRUNCATION:
        return _LLVM_ROUNDINGS.get(number, Rounding.TO_NEAREST_EVEN)
    return Rounding(number)


def _format(type_: ir.Type) -> Format:
    name = str(types.element_or_self(type_))
    if name not in _FORMATS:
        raise build.error(f"a rounding mode is supported only between IEEE formats, unlike {name}")
    return _FORMATS[name]


def _op(name: str, a: ir.Value | int, b: ir.Value | int) -> ir.Value:
    like = next(x for x in (a, b) if not isinstance(x, int))
    operands = [build.full_like(x, like) if isinstance(x, int) else x for x in (a, b)]
    if name in ("slt", "sgt", "eq"):
        return build.cmpi(name, *operands)
    return build.value(f"arith.{name}", operands)


def truncate(x: ir.Value, element: ir.Type, mode: Rounding = Rounding.TO_NEAREST_EVEN) -> ir.Value:
    """Round floats once, to a narrower type. No float op is built, so no target can alter this."""
    source, target = _format(x.type), _format(element)
    bits = convert("bitcast", x, types.integer(width(x.type)))
    is_negative = _op("slt", bits, 0)
    magnitude = _op("andi", bits, (1 << width(x.type) - 1) - 1)
    if source == _X87:
        exponent = _op("shli", _op("shrui", magnitude, 64), 63)
        magnitude = _op("ori", exponent, _op("andi", magnitude, (1 << 63) - 1))

    # Rebias the exponent. Below the target's normal numbers, shift the significand further instead.
    least_normal = source.bias - target.bias + 1
    exponent = _op("minsi", _op("maxsi", _op("shrui", magnitude, source.fraction), 1), least_normal)
    exact = _op("subi", magnitude, _op("shli", _op("subi", exponent, 1), source.fraction))
    shift = _op("subi", source.fraction - target.fraction + least_normal, exponent)
    shift = _op("minsi", shift, source.fraction + 2)

    dropped = _op("subi", _op("shli", 1, shift), 1)
    limit = build.full_like(target.infinity, bits)
    if mode is Rounding.TO_NEAREST_EVEN:
        is_odd = _op("andi", _op("shrui", exact, shift), 1)
        increment = _op("addi", _op("shrui", dropped, 1), is_odd)
    elif mode is Rounding.TO_NEAREST_AWAY:
        increment = _op("addi", _op("shrui", dropped, 1), 1)
    else:
        grows = {Rounding.DOWNWARD: is_negative, Rounding.UPWARD: _op("sgt", bits, -1)}.get(
            mode, build.full_like(0, is_negative)
        )
        increment = build.select(grows, dropped, build.full_like(0, bits))
        may_be_infinite = _op("ori", grows, _op("eq", magnitude, source.infinity))
        limit = build.select(may_be_infinite, limit, _op("subi", limit, 1))
    rounded = _op("minsi", _op("shrui", _op("addi", exact, increment), shift), limit)

    payload = _op("shrui", magnitude, source.fraction - target.fraction)
    payload = _op("andi", payload, (1 << target.fraction) - 1)
    nan = _op("ori", payload, target.infinity | 1 << target.fraction - 1)
    rounded = build.select(_op("sgt", magnitude, source.infinity), nan, rounded)
    if target == _X87:
        exponent = _op("shrui", rounded, 63)
        head = _op("ori", _op("shli", exponent, 1), _op("minsi", exponent, 1))
        rounded = _op("ori", _op("shli", head, 63), _op("andi", rounded, (1 << 63) - 1))
    signed = build.select(is_negative, _op("ori", rounded, 1 << width(element) - 1), rounded)
    return convert("bitcast", convert("trunci", signed, types.integer(width(element))), element)


def extend_f16(x: ir.Value, element: ir.Type) -> ir.Value:
    """Convert `f16` to a wider type, without an op on `f16`."""
    half, single = _FORMATS["f16"], _FORMATS["f32"]
    bits = convert("extsi", convert("bitcast", x, types.integer(16)), types.integer(32))
    magnitude = _op("andi", bits, (1 << 15) - 1)
    is_finite = _op("slt", magnitude, half.infinity)
    moved = _op("shli", magnitude, single.fraction - half.fraction)
    moved = build.select(is_finite, moved, _op("ori", moved, single.infinity))
    small = convert("bitcast", _op("ori", moved, _op("andi", bits, -1 << 31)), ir.F32Type.get())
    scale = build.full_like(2.0 ** (single.bias - half.bias), small)
    return convert("extf", build.value("arith.mulf", [small, scale]), element)


def to_sticky_f64(op: ir.Operation) -> ir.Value:
    """Build `arith.sitofp` or `uitofp` into `f64`, so that a narrower type can then round once.

    Of a number with more than 53 bits, only whether any of the last 11 is set is kept.
    """
    (number,), name = op.operands, op.name.removeprefix("arith.")
    if ir.IntegerType(types.element_or_self(number.type)).width > 53:
        low = (1 << 11) - 1
        sticky = _op("andi", _op("ori", number, _op("addi", _op("andi", number, low), low)), ~low)
        high = _op("shrsi", number, 52)
        is_short = _op("eq", high, 0)
        if name == "sitofp":
            is_short = _op("ori", is_short, _op("eq", high, -1))
        number = build.select(is_short, number, sticky)
    return convert(name, number, ir.F64Type.get())
