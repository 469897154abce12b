"""The conversions that every target would round wrongly: in the default mode, or twice.

    %y = arith.truncf %x downward : f64 to f32   ==>   %bits = arith.bitcast %x : f64 to i64
                                                       ...
                                                       %y = arith.bitcast %rounded : i32 to f32

What comes out has no derivative, so this waits until all requests are expanded.
"""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.ir import floats, rewrite, types

_TRUNCATIONS = ("arith.truncf", "llvm.fptrunc", floats.CONSTRAINED_TRUNCATION)


def needs_expansion(op: ir.Operation) -> bool:
    """Whether `op` is a truncation that has a mode, or that would be rounded to `f32` first."""
    return op.name in _TRUNCATIONS and (
        "roundingmode" in op.attributes
        or (floats.is_half(op.result.type) and floats.width(op.operands[0].type) > 32)
    )


def expand_roundings(root: ir.Operation) -> None:
    rewrite.apply_to_values(root, (*_TRUNCATIONS, "arith.sitofp", "arith.uitofp"), _rounded)


def _rounded(op: ir.Operation) -> ir.Value | None:
    element = types.element_or_self(op.result.type)
    if needs_expansion(op):
        return floats.truncate(op.operands[0], element, floats.rounding_of(op))
    if op.name == "llvm.fptrunc":
        return floats.convert("truncf", op.operands[0], element)
    if op.name not in _TRUNCATIONS and _is_rounded_twice(op):
        return floats.truncate(floats.to_sticky_f64(op), element)
    return None


def _is_rounded_twice(op: ir.Operation) -> bool:
    """An integer that `f32` cannot hold is beyond the range of `f16`, but not of `bf16`."""
    bits = ir.IntegerType(types.element_or_self(op.operands[0].type)).width
    return isinstance(types.element_or_self(op.result.type), ir.BF16Type) and 24 < bits <= 64
