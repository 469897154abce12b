"""Partial derivatives of narrow floats, which are computed in `f32` and rounded once."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps

from mlir import ir

from enzyme_mlir.autodiff.algebra import Algebra
from enzyme_mlir.ir import build, types, walk


def _wide_element(value: ir.Value) -> ir.Type:
    element = types.element_or_self(value.type)
    part = element.element_type if isinstance(element, ir.ComplexType) else element
    if not isinstance(part, ir.FloatType) or part.width >= 32:
        return element
    return ir.F32Type.get() if part == element else ir.ComplexType.get(ir.F32Type.get())


def widened(formula: Callable[..., ir.Value]) -> Callable[..., ir.Value]:
    """Give a formula wide values. The result is computed again: it may have overflowed."""

    @wraps(formula)
    def wide(algebra: Algebra, *values: ir.Value) -> ir.Value:
        *given, result = values
        element = _wide_element(result)
        if element == types.element_or_self(result.type):
            return formula(algebra, *values)
        seed, *operands = (algebra.cast(x, _wide_element(x)) for x in given)
        op, type_ = result.owner.operation, types.with_element(result.type, element)
        result = build.value(op.name, operands, type_, walk.attributes(op))
        return formula(algebra, seed, *operands, result)

    return wide
