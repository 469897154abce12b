"""The integer operations of a plan, which are those of MLIR's `arith` by the same names."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence


def signed(number: int, bits: int) -> int:
    half = 1 << bits - 1
    return (number + half) % (2 * half) - half


def _floor(a: int, b: int) -> int:
    """Divide. A size may be computed ahead of the test that guards it, so zero must not raise."""
    return a // b if b else 0


def _ceiling(a: int, b: int) -> int:
    return -_floor(-a, b)


def _truncated(a: int, b: int) -> int:
    return _floor(a, b) if (a < 0) == (b < 0) else _ceiling(a, b)


def _remainder(a: int, b: int) -> int:
    return a - b * _truncated(a, b)


_ORDERS = {"lt": operator.lt, "le": operator.le, "gt": operator.gt, "ge": operator.ge}
_SIGNED: dict[str, Callable[..., int]] = {
    "addi": operator.add,
    "subi": operator.sub,
    "muli": operator.mul,
    "andi": operator.and_,
    "ori": operator.or_,
    "xori": operator.xor,
    "shli": lambda a, b: a << b % 64,
    "shrsi": lambda a, b: a >> b % 64,
    "divsi": _truncated,
    "remsi": _remainder,
    "floordivsi": _floor,
    "ceildivsi": _ceiling,
    "maxsi": max,
    "minsi": min,
    "select": lambda condition, a, b: a if condition else b,
    "trunci": int,
    "eq": operator.eq,
    "ne": operator.ne,
    **{f"s{name}": order for name, order in _ORDERS.items()},
}
_UNSIGNED: dict[str, Callable[..., int]] = {
    "shrui": lambda a, b: a >> b % 64,
    "divui": _floor,
    "remui": _remainder,
    "ceildivui": _ceiling,
    "maxui": max,
    "minui": min,
    "extui": int,
    **{f"u{name}": order for name, order in _ORDERS.items()},
}
OPERATIONS = frozenset({*_SIGNED, *_UNSIGNED})


def compute(operation: str, bits: int, operands: Sequence[int]) -> int:
    """Return the result as a signed number. True is -1, as it is for one signed bit."""
    if operation in _UNSIGNED:
        result = _UNSIGNED[operation](*(x % (1 << bits) for x in operands))
    else:
        result = _SIGNED[operation](*operands)
    if isinstance(result, bool):
        return -result
    return result if operation == "extui" else signed(result, bits)
