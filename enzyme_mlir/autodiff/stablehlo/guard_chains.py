"""Gives a chain of guarded products one guard, at its end.

%a = guard %d, (multiply %d, %p)           %a = multiply %d, %p
%b = guard %a, (divide %a, %q)      ==>    %b = guard %d, (divide %a, %q)

A guard uses its derivative twice, so XLA ends a fusion there or copies the chain into both uses.
A `select` that made zeros of `%d` moves to the end too. What else uses `%a` keeps a guarded copy.
"""

from __future__ import annotations

from typing import NamedTuple

from mlir import ir

from enzyme_mlir.autodiff import guards
from enzyme_mlir.autodiff.guards import Conditions
from enzyme_mlir.autodiff.tidy.simplify import tidy_unknown_ops
from enzyme_mlir.ir import build, hlo, types, walk

_SELECT = "stablehlo.select"
_MOVES = frozenset(f"stablehlo.{x}" for x in "broadcast_in_dim reshape transpose".split())
_SUMS = frozenset({"stablehlo.add", "stablehlo.subtract"})
_SCALINGS = frozenset(f"stablehlo.{x}" for x in "convert divide multiply negate".split())
_MAX_CONDITIONS = 3
_MAX_DEPTH = 32


class _Mask(NamedTuple):
    """Where a value is zero."""

    kept: Conditions = ()
    """It is zero unless these hold."""
    head: tuple[ir.Value, ...] = ()
    """It is zero where the derivative at the start of its chain is, if that is tested."""
    is_complete: bool = False
    """Whether no choice makes any other zeros in it."""


def merge_guards(function: ir.Operation, is_final: bool) -> None:
    """If nothing will differentiate the function, its guards also take the plainer form."""
    selects = (op for op in walk.named(function, _SELECT) if guards.condition_of(op) is not None)
    blocks = dict.fromkeys(op.block for op in selects)
    for block in blocks:
        chains = _Chains(is_final)
        for op in walk.ops(block):
            with build.before(op):
                chains.visit(op)
    if blocks:
        tidy_unknown_ops(function)


class _Chains:
    """Goes through one block in order."""

    def __init__(self, is_final: bool) -> None:
        self._is_final = is_final
        self._masks: dict[ir.Value, _Mask] = {}
        """For the results of the linear ops so far."""
        self._guarded: dict[ir.Value, ir.Value] = {}
        """The term of each guard that was made here."""
        self._moved: dict[tuple[object, ...], ir.Value] = {}
        self._bare: dict[tuple[ir.Value, _Mask], ir.Value] = {}
        self._multiples: dict[tuple[ir.Value, ir.Value], bool] = {}

    def visit(self, op: ir.Operation) -> None:
        if (derivative := guards.derivative_of(op)) is not None:
            self._merge(op, derivative)
        elif side := _kept_side(op):
            self._masks[op.result] = self._mask_of_select(op.operands[side], op.operands[0], side)
        elif op.name in _SUMS:
            self._masks[op.result] = self._mask_of_sum(*op.operands)
        elif op.name in _MOVES:
            mask = self._mask(op.operands[0])
            kept = tuple((self._move(op, x), y) for x, y in mask.kept)
            self._masks[op.result] = _Mask(kept, (), mask.is_complete and not mask.head)
        elif op.name in _SCALINGS:
            scaled = [x for x in op.operands if guards.vanishes(op.result, x, True, depth=1)]
            self._masks[op.result] = self._mask(scaled[0]) if scaled else _Mask()

    def _mask(self, value: ir.Value) -> _Mask:
        return self._masks.get(value, _Mask())

    def _mask_of_select(self, term: ir.Value, condition: ir.Value, side: int) -> _Mask:
        """A product that is masked again is guarded by conditions which tell all its zeros."""
        mask, own, op = self._mask(term), (condition, side == 1), walk.definer(term)
        if own in mask.kept:
            return mask
        factors = op.operands if op is not None and op.name in _SCALINGS else ()
        is_guard = any(own in self._mask(x).kept for x in factors)
        return _Mask((*mask.kept, own), mask.head, mask.is_complete or is_guard)

    def _mask_of_sum(self, a: ir.Value, b: ir.Value) -> _Mask:
        kept = tuple(x for x in self._mask(a).kept if x in self._mask(b).kept)
        for mask, other in ((self._mask(a), b), (self._mask(b), a)):
            if mask.is_complete and len(mask.kept) == len(kept):
                if mask.head in ((), self._mask(other).head):
                    return mask
                if guards.vanishes(self._unmasked(other, _Mask(kept)), mask.head[0], always=True):
                    return mask
        return _Mask(kept)

    def _merge(self, guard: ir.Operation, derivative: ir.Value) -> None:
        term, mask = guard.operands[2], self._mask(derivative)
        if not self._is_multiple(term, derivative):
            return
        mask = mask if len(mask.kept) <= _MAX_CONDITIONS else _Mask()
        if not mask.is_complete:
            mask = _Mask(mask.kept, (self._unmasked(derivative, mask),), True)
        made = bare = self._unmasked(term, mask)
        for head in mask.head:
            zero = hlo.compare("EQ", head, 0)
            made = hlo.select(zero, 0, bare) if self._is_final else guards.without_nan(bare, zero)
            self._guarded[made], self._masks[made] = bare, mask._replace(kept=())
        for count, (condition, outcome) in enumerate(mask.kept, 1):
            made = hlo.select(condition, made, 0) if outcome else hlo.select(condition, 0, made)
            self._masks[made] = mask._replace(kept=mask.kept[:count])
        guard.result.replace_all_uses_with(made)

    def _is_multiple(self, term: ir.Value, derivative: ir.Value, depth: int = _MAX_DEPTH) -> bool:
        """Whether `term` is zero or NaN where `derivative` is zero. A guard's tangent is not."""
        if term == derivative or term not in self._masks or not depth:
            return term == derivative
        if (key := (term, derivative)) not in self._multiples:
            op = term.owner.operation
            operands = [op.operands[side]] if (side := _kept_side(op)) else list(op.operands)
            operands = [self._guarded[term]] if term in self._guarded else operands
            found = (self._is_multiple(x, derivative, depth - 1) for x in operands)
            combine = all if op.name in _SUMS else any if op.name in guards.PRODUCTS else next
            self._multiples[key] = op.name not in _MOVES and combine(found)
        return self._multiples[key]

    def _unmasked(self, value: ir.Value, mask: _Mask, depth: int = _MAX_DEPTH) -> ir.Value:
        """Build what equals `value` where `mask` is not zero, without the selects of `mask`."""
        if value not in self._masks or not (mask.kept or mask.head) or not depth:
            return value
        if (key := (value, mask)) not in self._bare:
            self._bare[key] = self._rebuilt(value.owner.operation, mask, depth - 1)
        return self._bare[key]

    def _rebuilt(self, op: ir.Operation, mask: _Mask, depth: int) -> ir.Value:
        value = op.result
        if value in self._guarded:
            return self._guarded[value] if self._masks[value].head == mask.head else value
        if (side := _kept_side(op)) and (op.operands[0], side == 1) in mask.kept:
            return self._unmasked(op.operands[side], mask, depth)
        if op.name in _MOVES:
            kept = self._mask(op.operands[0]).kept
            mask = _Mask(tuple((x, y) for x, y in kept if (self._move(op, x), y) in mask.kept))
        operands = [self._unmasked(x, mask, depth) for x in op.operands]
        if operands == list(op.operands):
            return value
        return build.value(op.name, operands, value.type, walk.attributes(op))

    def _move(self, op: ir.Operation, condition: ir.Value) -> ir.Value:
        """Do to `condition` what `op` does to its operand."""
        type_, attributes = (
            types.with_element(op.result.type, types.integer(1)),
            walk.attributes(op),
        )
        if (key := (condition, op.name, type_, *attributes.values())) not in self._moved:
            self._moved[key] = build.value(op.name, [condition], type_, attributes)
        return self._moved[key]


def _kept_side(op: ir.Operation) -> int:
    """If `op` chooses between zero and another operand, return the position of that, or else 0."""
    if op.name != _SELECT or hlo.shape(op.operands[0]) != hlo.shape(op.result):
        return 0
    return next((3 - i for i in (1, 2) if guards.number_in(op.operands[i]) == 0), 0)
