"""What the planner takes it to cost to save a value, and to compute it again."""

from __future__ import annotations

from math import prod

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.polynomials import Polynomial, Symbol
from enzyme_mlir.ir import hlo, types

# In units where saving and restoring one byte is 5.
_BYTE = 5
_ARITHMETIC = 1
RELOAD = 2
_DIVISION = 8
_TRANSCENDENTAL = 15
_ALLOCATION = 1000
_CHEAP_MATH = frozenset({"math.absf", "math.copysign", "math.fma"})

UNKNOWN_COUNT = 32
"""The guess for a trip count or an extent that is not static."""

NEVER_REPEATED = frozenset(
    f"stablehlo.{name}"
    for name in "cholesky convolution custom_call dot_general fft triangular_solve".split()
)
_MOVES = "broadcast_in_dim constant dynamic_slice iota reshape reverse slice transpose"
_FUSED = """abs add and clamp compare complex convert imag is_finite maximum minimum multiply negate
    not or real select sign subtract xor"""
_IN_XLA = {
    **{f"stablehlo.{name}": 0 for name in _MOVES.split()},
    **{f"stablehlo.{name}": 2 * _ARITHMETIC for name in _FUSED.split()},
    **{f"stablehlo.{name}": _DIVISION for name in ("divide", "pad")},
    "chlo.square": 2 * _ARITHMETIC,
}
"""For each element. XLA repeats arithmetic in each kernel that uses it. Any other op costs more
than saving its result."""


def is_cheap(op: ir.Operation) -> bool:
    """Whether XLA fuses it into its users, at less than the cost of reading its result."""
    return op.name in _IN_XLA or op.name.startswith(("arith.", "enzyme.ignore", "tensor."))


def saving(type_: ir.Type) -> int:
    return _BYTE * size_in_bytes(type_)


def copying(element: ir.Type, count: int, is_stacked: bool) -> int:
    """Return the cost of a snapshot. One that goes on a stack is allocated and copied again."""
    once = (saving(element) + RELOAD) * count
    return 2 * once + _ALLOCATION if is_stacked else once


def guess(count: Polynomial) -> int:
    """Return a guess for a trip count or an extent, of at least 1."""
    terms = (k * prod(map(_guess, x)) for x, k in count.terms.items() if k > 0)
    return sum(terms) or (UNKNOWN_COUNT if count.constant is None else 1)


def _guess(symbol: Symbol) -> int:
    if symbol.operation in ("minsi", "maxsi"):
        return (min if symbol.operation == "minsi" else max)(map(guess, symbol.operands))
    if "div" in symbol.operation and symbol.operands[1].constant:
        return max(guess(symbol.operands[0]) // guess(symbol.operands[1]), 1)
    return UNKNOWN_COUNT


def repeating(op: ir.Operation, type_: ir.Type) -> int:
    """Return the cost of running a load or a pure op again, for its result of `type_`."""
    if op.name in behaviour.LOADS:
        return RELOAD * _elements(type_)
    if not len(op.operands) or types.is_handle(type_):
        return 0
    if hlo.is_hlo(op):
        return _IN_XLA[op.name] * _elements(type_) if op.name in _IN_XLA else 2 * saving(type_)
    if behaviour.dialect(op.name) in ("math", "complex") and op.name not in _CHEAP_MATH:
        return _TRANSCENDENTAL * _elements(type_)
    if op.name == "arith.divf":
        return _DIVISION * _elements(type_)
    return _ARITHMETIC * _elements(type_) if types.is_differentiable(type_) else 0


def size_in_bytes(type_: ir.Type) -> int:
    """This is a guess for a dynamic shape. The size of a buffer is that of its descriptor."""
    if types.is_aggregate(type_):
        # No stack can hold one, so this must cost more than saving its members.
        return 1000 * (1 + sum(map(size_in_bytes, types.members(type_))))
    if types.is_handle(type_):
        return 8 * (3 + 2 * len(types.shape(type_)))
    return _elements(type_) * (types.byte_size(types.element_or_self(type_)) or 8)


def _elements(type_: ir.Type) -> int:
    if not isinstance(type_, (ir.RankedTensorType, ir.VectorType)):
        return 1
    return prod(UNKNOWN_COUNT if x == types.DYNAMIC else max(x, 1) for x in type_.shape)
