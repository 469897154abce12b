"""Elementwise ops. The formulas are in `tblgen/`; this turns each into the rules of both modes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.choices import CHOICES
from enzyme_mlir.autodiff import guards
from enzyme_mlir.autodiff.algebra import Algebra, zero_like
from enzyme_mlir.autodiff.batch.batch_mode import Batch
from enzyme_mlir.autodiff.forward import Forward
from enzyme_mlir.autodiff.interface import Helper
from enzyme_mlir.autodiff.reverse.reverse_mode import Reverse
from enzyme_mlir.ir import build, linalg, types, walk

Formula = Callable[..., ir.Value]
"""Takes an `Algebra`, a derivative, the operands of the op and its result."""

_MAX_CONDITIONS = 2
"""Each condition costs a guard one `select`. Beyond so many, a test for zero is cheaper."""


@dataclass(frozen=True)
class Partials:
    """The formulas of one op, by operand. None is a derivative of zero."""

    tangents: Sequence[Formula | None]
    adjoints: Sequence[Formula | None] | None = None
    holomorphic: bool = False
    plain: Sequence[Formula | None] | None = None
    """What an algebra that `is_plain` takes for both modes."""

    def algebra(self, driver: Helper, op: ir.Operation) -> Algebra:
        """Return the arithmetic in which the formulas are built for `op`."""
        return driver.algebra

    def forward(self, f: Forward, op: ir.Operation) -> None:
        operands, result, terms, algebra = list(op.operands), op.result, [], self.algebra(f, op)
        formulas = (algebra.is_plain and self.plain) or self.tangents
        for operand, formula in zip(operands, formulas, strict=True):
            shadow = f.shadow(operand)
            if shadow is not None and formula is not None:
                term = algebra.convert(formula(algebra, shadow, *operands, result), result)
                is_guarded = f.discards.level(operand).needs_guard and not algebra.strong_zero
                terms.append(guards.guard(shadow, term) if is_guarded else term)
        f.set_shadow(result, algebra.total(terms))
        _guard_tangent_of_guard(f, op)

    def reverse(self, r: Reverse, op: ir.Operation) -> None:
        operands, result, algebra = list(op.operands), op.result, self.algebra(r, op)
        kept, seed = r.kept_when(result), r.take_dense(result)
        seed = algebra.conj(seed) if self.holomorphic else seed
        formulas = (algebra.is_plain and self.plain) or self.adjoints or self.tangents
        for position, (operand, formula) in enumerate(zip(operands, formulas, strict=True)):
            if formula is not None and r.is_active(operand):
                term = algebra.convert(formula(algebra, seed, *operands, result), operand)
                if not algebra.strong_zero:
                    term = guards.guard(seed, term, kept)
                term = algebra.conj(term) if self.holomorphic else term
                r.add(operand, term, _operand_kept_when(r, op, position, kept))


def _wide_element(value: ir.Value) -> ir.Type:
    element = types.element_or_self(value.type)
    part = element.element_type if isinstance(element, ir.ComplexType) else element
    if not isinstance(part, ir.FloatType) or part.width >= 32:
        return element
    return ir.F32Type.get() if part == element else ir.ComplexType.get(ir.F32Type.get())


def widened(formula: Formula) -> Formula:
    """Have a formula of narrow floats computed in `f32`, to be rounded once.

    The result is computed again: it may have overflowed.
    """

    def wide(algebra: Algebra, *values: ir.Value) -> ir.Value:
        *given, result = values
        element = _wide_element(result)
        if algebra.is_plain or element == types.element_or_self(result.type):
            return formula(algebra, *values)
        seed, *operands = (algebra.cast(x, _wide_element(x)) for x in given)
        op, type_ = result.owner.operation, types.with_element(result.type, element)
        result = build.value(op.name, operands, type_, walk.attributes(op))
        return formula(algebra, seed, *operands, result)

    return wide


def _operand_kept_when(
    r: Reverse, op: ir.Operation, position: int, kept: guards.Conditions | None
) -> guards.Conditions | None:
    """Return when `op` gives an operand a part of its adjoint, which is `kept` as said."""
    if kept is None or op.name not in (guards.SELECTS if r.workspace.as_jax else CHOICES):
        return kept
    is_known = op.name in guards.SELECTS and len(kept) < _MAX_CONDITIONS
    return (*kept, (op.operands[0], position == 1)) if is_known else None


def _guard_tangent_of_guard(f: Forward, op: ir.Operation) -> None:
    """A partial derivative that was finite may have a tangent that is not."""
    where = guards.condition_of(op)
    source = op.operands[2] if where is not None and f.algebra.is_plain else op.result
    if where is not None and (shadow := f.shadow(source)) is not None:
        f.set_shadow(op.result, guards.without_nan(shadow, where))


def register(name: str, partials: Partials) -> None:
    Forward.rules[name] = partials.forward
    Reverse.rules[name] = partials.reverse


# These scale by a power of two. Only its exponent counts, so it has no derivative.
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


@Forward.rules("arith.select")
def _select_forward(f: Forward, op: ir.Operation) -> None:
    f.linear(op, [1, 2])
    _guard_tangent_of_guard(f, op)


@Reverse.rules("arith.select")
def _select_reverse(r: Reverse, op: ir.Operation) -> None:
    condition, kept, seed = op.operands[0], r.kept_when(op.result), r.take_dense(op.result)
    for position in (1, 2):
        if r.is_active(chosen := op.operands[position]):
            # Tensors that are chosen whole may differ in shape.
            zero = zero_like(seed if types.is_tensor(condition.type) else chosen)
            sides = (seed, zero) if position == 1 else (zero, seed)
            r.add(
                chosen, build.select(condition, *sides), _operand_kept_when(r, op, position, kept)
            )


@Batch.rules("arith.*", "math.*")
def _batch_elementwise(b: Batch, op: ir.Operation) -> None:
    kinds = [b.single_type(value) for value in [*op.operands, *op.results]]
    if any(isinstance(types.element(kind), (ir.ComplexType, ir.VectorType)) for kind in kinds):
        batch_elements(b, op)
    else:
        b.widen_operands(op, range(len(op.operands)))
        b.retype(op.results)


@Batch.rules("complex.*", "index.*", "llvm.*", "vector.*")
def batch_elements(b: Batch, op: ir.Operation) -> None:
    """Batch a pure op that does not take tensors of its operands, as a `linalg.generic` of it."""
    if not behaviour.is_pure(op):
        b.lane_by_lane(op)
        return
    mapped = [x for x in dict.fromkeys(op.operands) if b.has_lanes(x) or types.is_tensor(x.type)]
    elements = [types.element(type_) for type_ in op.results.types]

    def body(arguments: list[ir.Value]) -> list[ir.Value]:
        values = dict(zip(mapped, arguments, strict=True))
        operands = [values.get(operand, operand) for operand in op.operands]
        return list(build.op(op.name, operands, elements, walk.attributes(op)).results)

    b.replace(op, linalg.map_elements([b.widen(value) for value in mapped], elements, body))


@Batch.rules("arith.select")
def _batch_select(b: Batch, op: ir.Operation) -> None:
    condition = op.operands[0]
    kind = b.single_type(condition)
    if isinstance(types.element(kind), ir.VectorType):
        batch_elements(b, op)
        return
    whole = not types.is_tensor(kind)
    b.widen_operands(op, [1, 2] if whole else [0, 1, 2])
    if whole and b.has_lanes(condition) and types.shape(op.result.type):
        op.operands[0] = linalg.spread(condition, build.dims(op.operands[1]), [0])
    b.retype(op.results)
