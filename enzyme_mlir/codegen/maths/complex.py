"""The `complex` ops, some of which MLIR lowers well only away from the ends of the range."""

from __future__ import annotations

from collections.abc import Callable

from mlir import ir

from enzyme_mlir.autodiff.algebra import Algebra
from enzyme_mlir.dialect.mlir_passes import run_passes
from enzyme_mlir.ir import build, floats, rewrite, walk


def lower_complex(module: ir.Operation) -> None:
    """complex.div %x, %y   =>   real arithmetic on %x and %y, scaled by powers of two"""
    rewrite.apply(module, dict.fromkeys(_REWRITES, _mend))
    run_passes(module, "convert-complex-to-standard")


def _mend(op: ir.Operation) -> list[ir.Value]:
    e, type_ = Algebra(), ir.ComplexType(op.result.type)
    wide = ir.ComplexType.get(ir.F32Type.get()) if floats.width(type_.element_type) < 32 else type_
    operands = [e.cast(x, wide) for x in op.operands]
    return [e.cast(_REWRITES[op.name](e, walk.attributes(op), *operands), type_)]


def _times(e: Algebra, z: ir.Value, factor: ir.Value) -> ir.Value:
    return e.complex(e.mul(e.re(z), factor), e.mul(e.im(z), factor))


def _scale(e: Algebra, z: ir.Value) -> ir.Value:
    """Return a power of two that takes `z` away from the ends of the range. Mostly it is 1."""
    size = e.add(*(e.apply("math.absf", part) for part in (e.re(z), e.im(z))))
    grow = e.select(e.less(size, e.bound(-0.8, size)), e.bound(0.4, size), 1)
    return e.select(e.less(e.bound(1, size), size), 0.25, grow)


def _quotient(e: Algebra, flags: build.Attributes, x: ir.Value, y: ir.Value) -> ir.Value:
    above, below = _scale(e, x), _scale(e, y)
    quotient = build.value("complex.div", [_times(e, x, above), _times(e, y, below)], None, flags)
    return _times(e, quotient, e.div(below, above))


def _logarithm(e: Algebra, _: build.Attributes, z: ir.Value) -> ir.Value:
    """Near 1, the rounding of the modulus would be most of its logarithm."""
    a, b, scale = e.re(z), e.im(z), _scale(e, z)
    modulus = e.elementary("math.absf", _times(e, z, scale))
    excess = e.add(e.mul(e.sub(a, 1), e.add(a, 1)), e.mul(b, b))
    real = build.if_else(
        e.less(e.apply("math.absf", excess), 0.75),
        lambda: [e.mul(e.apply("math.log1p", excess), 0.5)],
        lambda: [e.sub(e.apply("math.log", modulus), e.apply("math.log", scale))],
    )
    return e.complex(real.result, e.apply("math.atan2", b, a))


def _power(e: Algebra, flags: build.Attributes, x: ir.Value, y: ir.Value) -> ir.Value:
    """MLIR's power of the modulus is best for a real `y`, and it knows zeros and infinities."""
    larger = e.apply("arith.maximumf", *(e.apply("math.absf", p) for p in (e.re(x), e.im(x))))
    is_regular = e.less(e.mul(larger, 0.5), larger)
    one, zero = e.like(1, larger), e.like(0, larger)
    is_hard = e.either(build.cmpf("one", e.im(y), zero), build.cmpf("one", _scale(e, x), one))
    vanishes = e.both(e.equal(larger, 0), e.less(0, e.re(y)))
    exponent = e.complex(e.re(y), e.select(vanishes, 0, e.im(y)))
    return build.if_else(
        e.both(is_regular, is_hard),
        lambda: [build.value("complex.exp", [e.mul(y, _logarithm(e, flags, x))], None, flags)],
        lambda: [build.value("complex.pow", [x, exponent], None, flags)],
    ).result


_REWRITES: dict[str, Callable[..., ir.Value]] = {
    "complex.div": _quotient,
    "complex.log": _logarithm,
    "complex.pow": _power,
    "complex.powi": _power,
}
