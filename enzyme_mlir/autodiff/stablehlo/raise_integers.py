"""The integer ops of `arith` and `math`, in StableHLO.

There an op says whether its operands have a sign, and here their type does: a signless integer is
signed. But `i1` is a boolean, whose `add` is an or, so it is computed as a byte and then truncated.
"""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.ir import hlo, types

_SIGNED = {
    "arith.addi": "add",
    "arith.subi": "subtract",
    "arith.muli": "multiply",
    "arith.divsi": "divide",
    "arith.ceildivsi": "divide",
    "arith.floordivsi": "divide",
    "arith.remsi": "remainder",
    "arith.maxsi": "maximum",
    "arith.minsi": "minimum",
    "arith.shli": "shift_left",
    "arith.shrsi": "shift_right_arithmetic",
    "math.absi": "abs",
}
_UNSIGNED = {
    "arith.divui": "divide",
    "arith.ceildivui": "divide",
    "arith.remui": "remainder",
    "arith.maxui": "maximum",
    "arith.minui": "minimum",
    "arith.shrui": "shift_right_logical",
}
ARITHMETIC = _SIGNED | _UNSIGNED

_FROM_SIGNED = ("arith.extsi", "arith.index_cast", "arith.sitofp", "arith.trunci")
_FROM_UNSIGNED = ("arith.extui", "arith.index_castui", "arith.uitofp")
CASTS = (*_FROM_SIGNED, *_FROM_UNSIGNED, "arith.fptosi", "arith.fptoui")

_DIRECTIONS = "EQ NE LT LE GT GE LT LE GT GE".split()
"""Of the predicates of `arith.cmpi`: two of equality, four signed and four unsigned."""


def _width(element: ir.Type) -> int:
    return ir.IntegerType(element).width


def _signed(x: ir.Value) -> ir.Value:
    if _width(hlo.element_type(x)) > 1:
        return x
    return hlo.apply("negate", hlo.convert(x, types.integer(8)))


def unsigned(x: ir.Value) -> ir.Value:
    """Return the bits of `x` as a number of an unsigned type."""
    width = _width(hlo.element_type(x))
    if width == 1:
        return hlo.convert(x, ir.IntegerType.get_unsigned(8))
    return hlo.make("bitcast_convert", [x], None, ir.IntegerType.get_unsigned(width))


def _wrapped(x: ir.Value, element: ir.Type) -> ir.Value:
    """Convert a number to a signless type, which keeps its low bits if it is narrower."""
    if _width(element) == 1:
        x = hlo.apply("and", x, 1)
    return hlo.convert(x, element)


def arithmetic(name: str, operands: list[ir.Value]) -> ir.Value:
    """Build an op of `ARITHMETIC`."""
    numbers = list(map(_signed if name in _SIGNED else unsigned, operands))
    result = hlo.apply(ARITHMETIC[name], *numbers)
    if "ceildiv" in name or "floordiv" in name:
        result = _rounded(result, numbers[0], numbers[1], upwards="ceildiv" in name)
    return _wrapped(result, hlo.element_type(operands[0]))


def _rounded(quotient: ir.Value, a: ir.Value, b: ir.Value, upwards: bool) -> ir.Value:
    """Round up or down the quotient of `a` and `b`, which has been rounded towards zero."""
    is_inexact = hlo.compare("NE", hlo.apply("remainder", a, b), 0)
    signs = [hlo.compare("LT", x, 0) for x in (a, b)]
    is_off = hlo.apply("and", is_inexact, hlo.compare("EQ" if upwards else "NE", *signs))
    return hlo.select(is_off, hlo.apply("add" if upwards else "subtract", quotient, 1), quotient)


def cast(name: str, x: ir.Value, element: ir.Type) -> ir.Value:
    """Build an op of `CASTS`."""
    if name in _FROM_SIGNED:
        x = _signed(x)
    elif name in _FROM_UNSIGNED:
        x = unsigned(x)
    else:
        kind = ir.IntegerType.get_unsigned if name == "arith.fptoui" else types.integer
        x = hlo.convert(x, kind(max(_width(element), 8)))
    return _wrapped(x, element) if isinstance(element, ir.IntegerType) else hlo.convert(x, element)


def compare(predicate: int, a: ir.Value, b: ir.Value) -> ir.Value:
    """Build an `arith.cmpi`."""
    if predicate >= 2:
        a, b = map(_signed if predicate < 6 else unsigned, (a, b))
    return hlo.compare(_DIRECTIONS[predicate], a, b)
