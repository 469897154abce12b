"""The arithmetic in which derivatives are built."""

from __future__ import annotations

from collections.abc import Sequence

from mlir import ir

from enzyme_mlir.autodiff.guards import guard
from enzyme_mlir.ir import build, linalg, llvm, types

Operand = ir.Value | float


def _is_float(value: ir.Value) -> bool:
    return isinstance(types.element_or_self(value.type), ir.FloatType)


def _values(operands: Sequence[Operand]) -> list[ir.Value]:
    """Turn numbers into constants like the first operand that is a value."""
    values = [x for x in operands if isinstance(x, ir.Value)]
    if len(values) == len(operands):
        return values
    return [x if isinstance(x, ir.Value) else build.full_like(x, values[0]) for x in operands]


def zero_like(value: ir.Value) -> ir.Value:
    return build.full_like(0, value)


class Algebra:
    """Builds arithmetic on real and complex scalars, vectors and tensors.

    `plus`, `minus`, `times` and `over` act on derivatives. They may be contracted and reassociated,
    and assume nothing about infinities or NaNs. The other methods compute partial derivatives from
    primal values, and keep strict semantics.
    """

    def __init__(self, strong_zero: bool = False, is_plain: bool = False) -> None:
        self.strong_zero = strong_zero
        self.is_plain = is_plain
        """Whether to take the cheapest formula, over one that holds over the whole range."""
        self.relaxed = {"fastmath": ir.Attribute.parse("#arith.fastmath<reassoc,nsz,contract>")}

    def plus(self, a: Operand, b: Operand) -> ir.Value:
        return self._arithmetic("add", [a, b], self.relaxed)

    def minus(self, a: Operand, b: Operand) -> ir.Value:
        return self._arithmetic("sub", [a, b], self.relaxed)

    def times(self, derivative: ir.Value, factor: Operand) -> ir.Value:
        return self._guard(derivative, self._arithmetic("mul", [derivative, factor], self.relaxed))

    def over(self, derivative: ir.Value, divisor: Operand) -> ir.Value:
        return self._guard(derivative, self._arithmetic("div", [derivative, divisor], self.relaxed))

    def total(self, terms: Sequence[ir.Value | None]) -> ir.Value | None:
        """Add derivatives, where None is zero."""
        result = None
        for term in terms:
            if term is not None:
                result = term if result is None else self.plus(result, term)
        return result

    def sum_over(self, derivative: ir.Value, axes: Sequence[int]) -> ir.Value:
        """Sum a tensor over `axes`. The result is a tensor, of rank 0 if no axis is left."""
        rank = len(types.shape(derivative.type))
        kept = [axis for axis in range(rank) if axis not in axes]
        zero = build.constant(0, types.element(derivative.type))
        start = build.splat(zero, [build.dim(derivative, axis) for axis in kept])
        maps = [linalg.projection(rank, range(rank)), linalg.projection(rank, kept)]
        reductions = [axis in axes for axis in range(rank)]
        return linalg.generic(
            [derivative], [start], maps, reductions, lambda x: [self.plus(x[1], x[0])]
        ).result

    def sum_elements(self, derivative: ir.Value) -> ir.Value:
        """Sum all the elements of a tensor into one value."""
        total = self.sum_over(derivative, range(len(types.shape(derivative.type))))
        return build.value("tensor.extract", [total], types.element(derivative.type))

    def add(self, a: Operand, b: Operand) -> ir.Value:
        return self._arithmetic("add", [a, b])

    def sub(self, a: Operand, b: Operand) -> ir.Value:
        return self._arithmetic("sub", [a, b])

    def mul(self, a: Operand, b: Operand) -> ir.Value:
        return self._arithmetic("mul", [a, b])

    def div(self, a: Operand, b: Operand) -> ir.Value:
        return self._arithmetic("div", [a, b])

    def neg(self, a: ir.Value) -> ir.Value:
        return self._arithmetic("neg", [a])

    def apply(self, name: str, *operands: Operand) -> ir.Value:
        return build.value(name, _values(operands))

    def elementary(self, name: str, *operands: Operand) -> ir.Value:
        """Apply an op of `math`, or its counterpart for complex numbers."""
        values = _values(operands)
        if not self.is_complex(values[0]):
            return build.value(name, values)
        name = name.removeprefix("math.").removesuffix("f")
        result = ir.ComplexType(values[0].type).element_type if name == "abs" else None
        return build.value(f"complex.{name}", values, result)

    def like(self, number: float, like: ir.Value) -> ir.Value:
        return build.full_like(number, like)

    def bound(self, fraction: float, like: ir.Value) -> ir.Value:
        """Return a power of two. At a `fraction` of -1 it is the smallest normal f32 or f64."""
        is_single = ir.FloatType(types.element_or_self(like.type)).width <= 32
        return self.like(2.0 ** round(fraction * (126 if is_single else 1022)), like)

    def select(self, condition: ir.Value, a: Operand, b: Operand) -> ir.Value:
        return build.select(condition, *_values([a, b]))

    def equal(self, a: Operand, b: Operand) -> ir.Value:
        a, b = _values([a, b])
        if self.is_complex(a):
            return build.value("complex.eq", [a, b], types.integer(1))
        return build.cmpf("oeq", a, b) if _is_float(a) else build.cmpi("eq", a, b)

    def at_least(self, a: Operand, b: Operand) -> ir.Value:
        return build.cmpf("oge", *_values([a, b]))

    def less(self, a: Operand, b: Operand) -> ir.Value:
        a, b = _values([a, b])
        return build.cmpf("olt", a, b) if _is_float(a) else build.cmpi("slt", a, b)

    def either(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return build.value("arith.ori", [a, b])

    def both(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return build.value("arith.andi", [a, b])

    def convert(self, number: ir.Value, like: ir.Value) -> ir.Value:
        """Return a number in the type of `like`."""
        if number.type == like.type:
            return number
        return self.cast(number, types.element_or_self(like.type))

    def cast(self, number: ir.Value, element: ir.Type) -> ir.Value:
        """Convert the elements of `number` to a float or complex type."""
        source, type_ = types.element_or_self(number.type), types.with_element(number.type, element)
        if source == element:
            return number
        if isinstance(element, ir.ComplexType):
            if not self.is_complex(number):
                return self.complex(self.cast(number, element.element_type), 0)
            parts = self.re(number), self.im(number)
            return self.complex(*(self.cast(x, element.element_type) for x in parts))
        if not isinstance(source, ir.FloatType):
            return build.value("arith.sitofp", [number], type_)
        widens = source.width < ir.FloatType(element).width
        return build.value("arith.extf" if widens else "arith.truncf", [number], type_)

    def is_complex(self, value: ir.Value) -> bool:
        return isinstance(types.element_or_self(value.type), ir.ComplexType)

    def re(self, z: ir.Value) -> ir.Value:
        return build.value("complex.re", [z], ir.ComplexType(z.type).element_type)

    def im(self, z: ir.Value) -> ir.Value:
        return build.value("complex.im", [z], ir.ComplexType(z.type).element_type)

    def conj(self, z: ir.Value) -> ir.Value:
        return build.value("complex.conj", [z])

    def complex(self, re: Operand, im: Operand) -> ir.Value:
        parts = _values([re, im])
        return build.value("complex.create", parts, ir.ComplexType.get(parts[0].type))

    def _guard(self, derivative: ir.Value, scaled: ir.Value) -> ir.Value:
        """Keep a zero derivative zero, even against an infinity or a NaN, if that was asked for."""
        return guard(derivative, scaled) if self.strong_zero else scaled

    def _arithmetic(
        self, name: str, operands: Sequence[Operand], flags: build.Attributes | None = None
    ) -> ir.Value:
        values = _values(operands)
        type_ = values[0].type
        if isinstance(types.element_or_self(type_), ir.FloatType):
            return build.value(f"arith.{name}f", values, type_, flags)
        if isinstance(type_, ir.ComplexType):
            return build.value(f"complex.{name}", values, type_, flags)
        if types.is_aggregate(type_):
            positions = range(len(types.members(type_)))
            members = ([llvm.member(x, i) for x in values] for i in positions)
            return llvm.aggregate([self._arithmetic(name, x, flags) for x in members], type_)
        element = types.element(type_)
        if types.is_tensor(type_) and isinstance(element, (ir.ComplexType, ir.VectorType)):
            return linalg.map_elements(
                values, [element], lambda x: [self._arithmetic(name, x, flags)]
            )[0]
        return build.value("arith.divsi" if name == "div" else f"arith.{name}i", values, type_)
