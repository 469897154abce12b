"""The ops that multiply or divide by a power of two.

Only the exponent of the scale counts, so its derivative is zero, like that of a rounding.
"""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.autodiff.algebra import Algebra
from enzyme_mlir.autodiff.rules.elementwise import Partials, register
from enzyme_mlir.ir import build


def _factor(scale: ir.Value, narrow: ir.Value, wide: ir.Value) -> ir.Value:
    return build.value("arith.scaling_extf", [build.full_like(1, narrow), scale], wide.type)


def _extend(a: Algebra, seed: ir.Value, x: ir.Value, scale: ir.Value, y: ir.Value) -> ir.Value:
    return a.times(a.convert(seed, y), _factor(scale, x, y))


def _truncate(a: Algebra, seed: ir.Value, x: ir.Value, scale: ir.Value, y: ir.Value) -> ir.Value:
    return a.over(a.convert(seed, x), _factor(scale, y, x))


def _ldexp(_: Algebra, seed: ir.Value, x: ir.Value, power: ir.Value, y: ir.Value) -> ir.Value:
    return build.value("llvm.intr.ldexp", [seed, power])


register("llvm.intr.ldexp", Partials([_ldexp, None]))
register("arith.scaling_extf", Partials([_extend, None]))
register("arith.scaling_truncf", Partials([_truncate, None]))
