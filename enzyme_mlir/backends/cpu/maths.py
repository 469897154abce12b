"""The `math` ops, and conversions, that MLIR would lower inaccurately or not at all."""

from __future__ import annotations

from collections.abc import Callable

from mlir import ir

from enzyme_mlir.backends.cpu import cells, passes, symbols
from enzyme_mlir.ir import build, rewrite, types, walk

_LIBRARY = frozenset(f"math.{x}" for x in "acosh asinh atanh cbrt erf erfc expm1 log1p".split())
"""Ops for which LLVM has no intrinsic. They call the C library, one element at a time."""

_MAX_INLINE_POWER = 16


def lower_math(module: ir.Operation) -> None:
    for op in walk.named(module, "math.fpowi", "arith.truncf"):
        with build.before(op):
            value = _power(op) if op.name == "math.fpowi" else _narrowing(op)
        if value is not None:
            rewrite.replace(op, [value])
    passes.run(
        module,
        "math-expand-ops{ops=clampf}",
        "math-extend-to-supported-types",
        "arith-emulate-unsupported-floats{source-types=bf16 target-type=f32}",
        "arith-expand{include-bf16}",
    )
    library = _Library(module)
    for op in walk.named(module, *_LIBRARY):
        with build.before(op):
            rewrite.replace(op, [library.apply(op.name.removeprefix("math."), op.operands[0])])


def _convert(name: str, value: ir.Value, element: ir.Type) -> ir.Value:
    type_ = types.with_element(value.type, element)
    return value if type_ == value.type else build.value(f"arith.{name}", [value], type_)


def _constant_exponent(value: ir.Value) -> int | None:
    op = walk.definer(value)
    dense = op.attributes["value"] if op is not None and op.name == "arith.constant" else None
    if isinstance(dense, ir.DenseElementsAttr) and dense.is_splat:
        return ir.IntegerAttr(dense.get_splat_value()).value
    return walk.constant_int(value)


def _power(op: ir.Operation) -> ir.Value:
    """Multiply out a small constant power. For others, repeated squaring would lose digits."""
    base, exponent = op.operands
    count = _constant_exponent(exponent)
    if count is not None and 0 <= count <= _MAX_INLINE_POWER:
        product = build.constant(1, base.type)
        for bit in f"{count:b}":
            product = build.value("arith.mulf", [product, product])
            product = build.value("arith.mulf", [product, base]) if bit == "1" else product
        return product
    f64, element = ir.F64Type.get(), types.element(base.type)
    power = build.value(
        "math.powf", [_convert("extf", base, f64), _convert("sitofp", exponent, f64)]
    )
    if element.width < 32:
        power = _convert("truncf", power, ir.F32Type.get())
    return _convert("truncf", power, element)


def _narrowing(op: ir.Operation) -> ir.Value | None:
    """Narrow f64 to 16 bits through f32, rounding to odd there so as to round only once."""
    wide, element = op.operands[0], types.element(op.result.type)
    if types.element(wide.type).width != 64 or element.width != 16:
        return None
    f32, i32 = ir.F32Type.get(), types.integer(32)
    nearest = _convert("truncf", wide, f32)
    sizes = [
        build.value("math.absf", [x]) for x in (_convert("extf", nearest, ir.F64Type.get()), wide)
    ]
    is_beyond, is_inexact = (_convert("extui", build.cmpf(x, *sizes), i32) for x in ("ogt", "one"))
    toward_zero = build.arith("subi", _convert("bitcast", nearest, i32), is_beyond)
    odd = _convert("bitcast", build.arith("ori", toward_zero, is_inexact), f32)
    return _convert("truncf", odd, element)


class _Library:
    """Builds calls to the C library, and declares each function once."""

    def __init__(self, module: ir.Operation) -> None:
        self._module = module
        self._symbols = ir.SymbolTable(module)

    def apply(self, name: str, operand: ir.Value) -> ir.Value:
        type_ = operand.type
        if not isinstance(type_, ir.VectorType):
            return self._call(name, operand)
        flat = cells.flat_vector(cells.length_of(operand), type_.element_type)
        helper = self._helper(f"enzyme.{name}.{flat}", flat, lambda x: self._each(name, x))
        result = build.call(helper, [build.value("vector.shape_cast", [operand], flat)]).result
        return build.value("vector.shape_cast", [result], type_)

    def _call(self, name: str, scalar: ir.Value) -> ir.Value:
        type_ = scalar.type
        name += "f" if isinstance(type_, ir.F32Type) else ""
        signature, marks = (
            ir.FunctionType.get([type_], [type_]),
            {"llvm.readnone": ir.UnitAttr.get()},
        )
        with build.at_start(walk.body(self._module)):
            function = symbols.declare(self._symbols, name, signature, marks)
        return symbols.call(function, [scalar], [type_]).result

    def _each(self, name: str, vector: ir.Value) -> ir.Value:
        def one(position: ir.Value, carries: list[ir.Value]) -> list[ir.Value]:
            scalar = self._call(name, cells.element(vector, position))
            attributes = {"static_position": build.i64s([types.DYNAMIC])}
            operands = [scalar, carries[0], position]
            return [build.value("vector.insert", operands, vector.type, attributes)]

        return build.for_loop(0, cells.length_of(vector), [vector], one).result

    def _helper(
        self, name: str, type_: ir.Type, body: Callable[[ir.Value], ir.Value]
    ) -> ir.Operation:
        if name not in self._symbols:
            with build.at_start(walk.body(self._module)):
                function = build.function(name, [type_], [type_])
            self._symbols.insert(function)
            with ir.InsertionPoint(walk.body(function)):
                build.op("func.return", [body(walk.body(function).arguments[0])])
        return self._symbols[name].operation
