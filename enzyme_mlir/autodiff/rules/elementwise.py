"""Elementwise ops. The formulas are in `tblgen/`; this turns each into the rules of both modes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.discards import CHOICES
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

    def algebra(self, driver: Helper, op: ir.Operation) -> Algebra:
        """Return the arithmetic in which the formulas are built for `op`."""
        return driver.algebra

    def forward(self, f: Forward, op: ir.Operation) -> None:
        operands, result, terms, algebra = list(op.operands), op.result, [], self.algebra(f, op)
        for operand, formula in zip(operands, self.tangents, strict=True):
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
        formulas = self.adjoints or self.tangents
        for position, (operand, formula) in enumerate(zip(operands, formulas, strict=True)):
            if formula is not None and r.is_active(operand):
                term = algebra.convert(formula(algebra, seed, *operands, result), operand)
                if not algebra.strong_zero:
                    term = guards.guard(seed, term, kept)
                term = algebra.conj(term) if self.holomorphic else term
                r.add(operand, term, _operand_kept_when(op, position, kept))


def _operand_kept_when(
    op: ir.Operation, position: int, kept: guards.Conditions | None
) -> guards.Conditions | None:
    """Return when `op` gives an operand a part of its adjoint, which is `kept` as said."""
    if kept is None or op.name not in CHOICES:
        return kept
    is_known = op.name in guards.SELECTS and len(kept) < _MAX_CONDITIONS
    return (*kept, (op.operands[0], position == 1)) if is_known else None


def _guard_tangent_of_guard(f: Forward, op: ir.Operation) -> None:
    """A partial derivative that was finite may have a tangent that is not."""
    where = guards.condition_of(op)
    if where is not None and (shadow := f.shadow(op.result)) is not None:
        f.set_shadow(op.result, guards.without_nan(shadow, where))


def register(name: str, partials: Partials) -> None:
    Forward.rules[name] = partials.forward
    Reverse.rules[name] = partials.reverse


@Forward.rules("arith.select")
def _select_forward(f: Forward, op: ir.Operation) -> None:
    f.linear(op, [1, 2])
    _guard_tangent_of_guard(f, op)


@Reverse.rules("arith.select")
def _select_reverse(r: Reverse, op: ir.Operation) -> None:
    condition, first, second = op.operands
    kept, seed = r.kept_when(op.result), r.take_dense(op.result)
    # Tensors that are chosen whole may differ in shape.
    is_whole = not types.is_tensor(condition.type)
    if r.is_active(first):
        zero = zero_like(first if is_whole else seed)
        r.add(first, build.select(condition, seed, zero), _operand_kept_when(op, 1, kept))
    if r.is_active(second):
        zero = zero_like(second if is_whole else seed)
        r.add(second, build.select(condition, zero, seed), _operand_kept_when(op, 2, kept))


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


@Batch.rules("enzyme.ignore_derivatives", "ub.poison")
def _batch_unchanged(b: Batch, op: ir.Operation) -> None:
    b.retype(op.results)


@Forward.rules("enzyme.broadcast")
def _broadcast_forward(f: Forward, op: ir.Operation) -> None:
    f.linear(op, [0])


@Reverse.rules("enzyme.broadcast")
def _broadcast_reverse(r: Reverse, op: ir.Operation) -> None:
    source, seed = op.operands[0], r.take_dense(op.result)
    if types.is_tensor(source.type):
        r.add(source, r.algebra.sum_over(seed, range(len(walk.integers(op, "shape")))))
    else:
        r.add(source, r.algebra.sum_elements(seed))


@Batch.rules("enzyme.broadcast")
def _batch_broadcast(b: Batch, op: ir.Operation) -> None:
    source, added = op.operands[0], walk.integers(op, "shape")
    lanes, *rest = build.dims(source)
    axes = [0, *range(1 + len(added), 1 + len(added) + len(rest))]
    b.replace(op, [linalg.spread(source, [lanes, *added, *rest], axes)])
