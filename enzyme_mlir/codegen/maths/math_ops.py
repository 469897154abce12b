"""The `math` ops, and conversions, that MLIR would lower inaccurately or not at all."""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.autodiff.algebra import Algebra
from enzyme_mlir.autodiff.lower.rounding import expand_roundings
from enzyme_mlir.codegen import simd
from enzyme_mlir.dialect.mlir_passes import run_passes
from enzyme_mlir.ir import build, floats, rewrite, types, vectors, walk
from enzyme_mlir.ir.floats import convert

HALVES = "enzyme.halves"
"""Says which of "f16" and "bf16" a module may hold, so that no later stage has to search it."""

_MAX_PLAIN_POWER, _MAX_INLINE_POWER = 4, 16
_CLASSES = {"math.isnan": 0x3, "math.isinf": 0x204, "math.isfinite": 0x1F8, "math.isnormal": 0x108}
"""The masks that LLVM's `is.fpclass` takes."""


def lower_math(module: ir.Operation) -> None:
    """Rewrite those ops, and have 16-bit floats computed in `f32`.

    math.fpowi %x, 2          =>   arith.mulf %x, %x
    math.exp %h : f16         =>   arith.truncf (math.exp (arith.extf %h) : f32)
    """
    rewrite.apply(module, _REWRITES)
    if walk.named(module, "arith.scaling_truncf"):
        run_passes(module, "arith-expand")
    # Only now, since all of the above may end in a truncation.
    expand_roundings(module)
    halves = floats.halves_in(module)
    module.attributes[HALVES] = ir.StringAttr.get(" ".join(sorted(halves)))
    if halves:
        run_passes(
            module,
            "math-extend-to-supported-types{extra-types=f80,f128}",
            "arith-emulate-unsupported-floats{source-types=bf16 target-type=f32}",
        )
        rewrite.apply(module, {"arith.extf": _extension})
    rewrite.apply(module, dict.fromkeys(("arith.maximumf", "arith.minimumf"), _extremum))
    run_passes(module, "arith-expand{include-bf16 include-f8e8m0}")


def _constant_exponent(value: ir.Value) -> int | None:
    op = walk.definer(value)
    dense = op.attributes["value"] if op is not None and op.name == "arith.constant" else None
    if isinstance(dense, ir.DenseElementsAttr) and dense.is_splat:
        return ir.IntegerAttr(dense.get_splat_value()).value
    return walk.constant_int(value)


def _multiplied_out(base: ir.Value, count: int) -> ir.Value:
    """Raise to a power by squaring. Past a few products, their roundings are added back."""
    e = Algebra()
    high, low = e.like(1, base), e.like(0, base)

    def times(factor: ir.Value, weight: ir.Value) -> tuple[ir.Value, ir.Value]:
        product = e.mul(high, factor)
        rounding = e.apply("math.fma", high, factor, e.neg(product))
        return product, e.apply("math.fma", low, weight, rounding)

    for bit in f"{count:b}":
        high, low = times(high, e.add(high, high))
        if bit == "1":
            high, low = times(base, base)
    if count <= _MAX_PLAIN_POWER:
        return high
    # An infinity has no error, and a zero keeps its sign.
    is_regular = e.less(e.apply("math.absf", low), e.apply("math.absf", high))
    return e.select(is_regular, e.add(high, low), high)


def _power(op: ir.Operation) -> list[ir.Value]:
    base, exponent = op.operands
    count, element = _constant_exponent(exponent), types.element_or_self(base.type)
    if count is not None and 0 <= count <= _MAX_INLINE_POWER:
        single = convert("extf", base, ir.F32Type.get()) if floats.width(element) < 32 else base
        return [convert("truncf", _multiplied_out(single, count), element)]
    wide = element if ir.FloatType(element).width > 64 else ir.F64Type.get()
    power = build.value(
        "math.powf", [convert("extf", base, wide), convert("sitofp", exponent, wide)]
    )
    return [convert("truncf", power, element)]


def _extension(op: ir.Operation) -> list[ir.Value] | None:
    """Extend 16 bits through f32, and without the flag `contract`.

    The passes that compute in f32 set that flag, with which a rounding just before would fold away.
    """
    if not floats.is_half(op.operands[0].type):
        return None
    single = convert("extf", op.operands[0], ir.F32Type.get())
    return [convert("extf", single, types.element_or_self(op.result.type))]


def _fma(op: ir.Operation) -> list[ir.Value] | None:
    """Compute a 16-bit fma in f64 as LLVM would, but without its call to narrow the result."""
    element, f64 = types.element_or_self(op.result.type), ir.F64Type.get()
    if simd.width(element) != 16:
        return None
    wide = build.value("math.fma", [convert("extf", x, f64) for x in op.operands])
    return [convert("truncf", wide, element)]


def _copysign(op: ir.Operation) -> list[ir.Value] | None:
    """Copy the sign of a bf16 as a bit: LLVM aborts on some of the code that it makes otherwise."""
    element = types.element_or_self(op.result.type)
    if not isinstance(element, ir.BF16Type):
        return None
    size, sign = (convert("bitcast", x, types.integer(16)) for x in op.operands)
    flip = build.arith("andi", build.arith("xori", size, sign), -(1 << 15))
    return [convert("bitcast", build.arith("xori", size, flip), element)]


def _clamp(op: ir.Operation) -> list[ir.Value]:
    x, low, high = op.operands
    return [build.value("arith.maximumf", [build.value("arith.minimumf", [x, high]), low])]


def _extremum(op: ir.Operation) -> list[ir.Value] | None:
    """Use the intrinsic, which puts -0 below +0. MLIR's expansion into a comparison does not."""
    return None if walk.has_fastmath(op, "nsz") else _intrinsic(op, op.name[len("arith.") : -1])


def _is_class(op: ir.Operation) -> list[ir.Value]:
    mask = ir.IntegerAttr.get(types.integer(32), _CLASSES[op.name])
    return _intrinsic(op, "is.fpclass", bit=mask)


def _intrinsic(op: ir.Operation, name: str, **attributes: ir.Attribute) -> list[ir.Value]:
    """Build an intrinsic of LLVM's, whose vectors have one dimension, in place of `op`."""
    is_vector = isinstance(op.result.type, ir.VectorType)
    operands = [vectors.flatten(x) if is_vector else x for x in op.operands]
    flat = types.with_element(operands[0].type, types.element_or_self(op.result.type))
    result = build.value(f"llvm.intr.{name}", operands, flat, attributes)
    return [vectors.reshape(result, op.result.type)]


_REWRITES: dict[str, rewrite.Rewrite] = {
    "math.clampf": _clamp,
    "math.copysign": _copysign,
    "math.fma": _fma,
    "math.fpowi": _power,
    **dict.fromkeys(_CLASSES, _is_class),
}
