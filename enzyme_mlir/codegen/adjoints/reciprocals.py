"""Shares one reciprocal among the divisions of a derivative in a loop.

    %dx = %d / %y                      %v = 1 / %y
    %dy = -%d * (%x / %y / %y)   =>    %dx = %d * %v
                                       %dy = -%d * (%x * %v * %v)

The derivative of a quotient takes two divisions, and a third if the quotient is computed again. The
divider then sets the pace of a loop, and is most of the latency of a recurrence. To hold over the
whole range, as the rule does, a very small or large `%y` is first scaled by a power of two.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from mlir import ir

from enzyme_mlir.analysis.joins import LOOPS
from enzyme_mlir.autodiff.algebra import Algebra
from enzyme_mlir.autodiff.iterations import slice_of
from enzyme_mlir.autodiff.tidy.simplify import simplify
from enzyme_mlir.dialect.marks import generated_functions
from enzyme_mlir.ir import buffers, build, remarks, rewrite, types, walk

_SCALE = 2.0**64
"""Enough to give any `f32` or `f64` a normal reciprocal."""


class _Division(NamedTuple):
    """`factor * dividend / divisor`, or with a `quotient` the slope `dividend / divisor^2`."""

    op: ir.Operation
    dividend: ir.Value
    divisor: ir.Value
    factor: float = 1
    quotient: ir.Value | None = None


def share_reciprocals(module: ir.Operation) -> None:
    for function in generated_functions(module):
        groups: dict[tuple[ir.Block, ir.Value], list[_Division]] = {}
        for op in walk.named(function, "arith.divf"):
            found = _as_relaxed(op) if _allows_reciprocal(op) else _as_slope(op)
            if found is not None and isinstance(found.divisor.type, (ir.F32Type, ir.F64Type)):
                groups.setdefault((op.block, found.divisor), []).append(found)
        if worthwhile := list(filter(_pays, groups.values())):
            products = [pair for group in worthwhile for pair in _multiply(group)]
            for op, product in products:
                rewrite.replace(op, [product])
            simplify(function)


def _allows_reciprocal(op: ir.Operation) -> bool:
    """A derivative's flags leave out `arcp`, only because LLVM would not scale the divisor."""
    is_derivative = op.attributes.get("fastmath") == Algebra().relaxed["fastmath"]
    return is_derivative or walk.has_fastmath(op, "arcp")


def _operands(value: ir.Value, name: str) -> list[ir.Value]:
    """Return the operands of the op that makes `value`, or none unless it has this name."""
    op = walk.definer(value)
    return list(op.operands) if op is not None and op.name == name else []


def _as_relaxed(op: ir.Operation) -> _Division:
    dividend, divisor = op.operands
    (divisor,) = _operands(divisor, "enzyme.broadcast") or [divisor]
    match _operands(divisor, "arith.addf"):
        case [root, again] if root == again and _operands(root, "math.sqrt"):
            return _Division(op, dividend, root, 0.5)
    return _Division(op, dividend, divisor)


def _as_slope(op: ir.Operation) -> _Division | None:
    """Match the formula `QuotientSlope`."""
    match [_operands(x, "arith.select") for x in op.operands]:
        case [[is_subnormal, x, quotient], [same, square, y]] if is_subnormal == same:
            tests = (_operands(z, "arith.cmpf") for z in _operands(same, "arith.andi"))
            sizes = [z for test in tests for z in test if _operands(z, "math.absf") == [quotient]]
            # An adjoint may have loaded the quotient.
            fits = _operands(quotient, "arith.divf") == [x, y] or _operands(quotient, "memref.load")
            if fits and len(sizes) == 2 and _operands(square, "arith.mulf") == [y, y]:
                return _Division(op, x, y, quotient=quotient)
    return None


def _pays(group: Sequence[_Division]) -> bool:
    """Whether a loop is left with fewer divisions, or with one of a number for one of lanes."""
    op, _, divisor, _, quotient = group[0]
    loop = next((x for x in walk.ancestors(op) if x.name in LOOPS), None)
    if loop is None or len(group) > 1 or op.result.type != divisor.type:
        return loop is not None
    if quotient is not None:
        # The formula has two uses for it.
        return bool(_operands(quotient, "arith.divf")) and len(walk.users(quotient)) == 2
    return all(map(walk.definer, slice_of([divisor], loop)))


def _multiply(group: Sequence[_Division]) -> list[tuple[ir.Operation, ir.Value]]:
    """Build a product for each division. They are strict, or LLVM would cancel the scaling.

    The factors all lie on one side of 1, so a product leaves the range only if the quotient does.
    """
    a, y = Algebra(), group[0].divisor
    remarks.remark(group[0].op, "multiplied by a reciprocal")
    with build.before(group[0].op):
        size = a.apply("math.absf", y)
        scale = a.select(a.less(2 * _SCALE, size), 1 / _SCALE, a.like(1, y))
        scale = a.select(a.less(size, 0.5 / _SCALE), _SCALE, scale)
        inverse = a.div(1, a.mul(y, scale))
    products = []
    for op, x, _, factor, quotient in group:
        with build.before(op):
            factors = [scale, a.mul(inverse, factor)]
            if quotient is not None:
                factors = [scale, scale, inverse, inverse]
            for each in factors:
                each = each if x.type == y.type else buffers.broadcast(each, types.shape(x.type))
                x = a.mul(x, each)
        products.append((op, x))
    return products
