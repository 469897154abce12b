"""Checks for the integer divisions that would end the process.

They are made in the LLVM dialect, where the divisions of every other dialect have become four ops.
"""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.backends.cpu.llvm.words import binary, constant, icmp, refuse
from enzyme_mlir.ir import build, offsets, types, walk

_SIGNED, _UNSIGNED = ("llvm.sdiv", "llvm.srem"), ("llvm.udiv", "llvm.urem")


def check_divisions(module: ir.Operation) -> None:
    """llvm.udiv %a, %b   =>   cf.assert (%b != 0), "…"; llvm.udiv %a, %b"""
    for op in walk.named(module, *_SIGNED, *_UNSIGNED):
        is_safe = (offsets.constant_of(op.operands[1]) or 0) > 0
        if not is_safe and op.block.owner.operation.name == "llvm.func":
            with build.before(op):
                _guard(op)


def _equals(value: ir.Value, number: int) -> ir.Value:
    return icmp("eq", value, constant(number, value.type))


def _any(mask: ir.Value) -> ir.Value:
    is_vector = isinstance(mask.type, ir.VectorType)
    return (
        build.value("llvm.intr.vector.reduce.or", [mask], types.integer(1)) if is_vector else mask
    )


def _guard(op: ir.Operation) -> None:
    dividend, divisor = op.operands
    refuse(_any(_equals(divisor, 0)), "integer division by zero")
    if op.name in _SIGNED:
        least = -(1 << ir.IntegerType(types.element_or_self(divisor.type)).width - 1)
        overflows = binary("and", _equals(dividend, least), _equals(divisor, -1))
        refuse(_any(overflows), f"integer division of {least} by -1 overflows")
