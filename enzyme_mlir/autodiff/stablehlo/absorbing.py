"""Contractions in which the zeros of a derivative absorb the other operand's infinities and NaNs.

A `dot_general` or a `convolution` has no place for a guard inside. It is marked instead, which its
tangents and batches inherit. Last of all it gets a slow path, for a result that holds NaN.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce

from mlir import ir

from enzyme_mlir.analysis.discards import ABSORBING
from enzyme_mlir.autodiff.guards import without_nan
from enzyme_mlir.ir import build, hlo, rewrite, types, walk

CONTRACTIONS = ("stablehlo.convolution", "stablehlo.dot_general")


def absorbing(op: ir.Operation) -> list[int]:
    return walk.integers(op, ABSORBING) if ABSORBING in op.attributes else []


def absorb(contraction: ir.Operation, position: int) -> None:
    contraction.attributes[ABSORBING] = build.i64s(sorted({*absorbing(contraction), position}))


def is_finite(x: ir.Value) -> ir.Value:
    size = hlo.part("abs", x) if hlo.is_complex(x) else x
    return hlo.make("is_finite", [size], None, types.integer(1))


def guard_matrices(derivatives: Sequence[ir.Value], term: ir.Value) -> ir.Value:
    """Guard a `term` whose every matrix is linear in that of `derivatives` at the same place.

    Where their batch axes differ, it is guarded as a whole.
    """
    batches = {tuple(hlo.shape(x)[:-2]) for x in [term, *derivatives]}
    batch = len(batches.pop()) if len(batches) == 1 else 0
    zeros = [
        hlo.reduce(hlo.compare("EQ", x, 0), range(batch, hlo.rank(x)), "and", 1)
        for x in derivatives
    ]
    is_zero = reduce(partial(hlo.apply, "and"), zeros)
    return without_nan(term, hlo.broadcast(is_zero, hlo.shape(term), range(batch)))


def lower_absorbing(function: ir.Operation) -> None:
    """The contraction stays outside the branch: inside one, XLA runs convolutions slowly."""
    for op in walk.named(function, *CONTRACTIONS):
        if positions := absorbing(op):
            del op.attributes[ABSORBING]
            uses = rewrite.uses_of(op)
            with build.after(op):
                rewrite.redirect(uses, [_checked(op, positions)])


def _checked(op: ir.Operation, positions: Sequence[int]) -> ir.Value:
    plain = op.result
    test = hlo.reduce(hlo.compare("EQ", plain, plain), range(hlo.rank(plain)), "and", 1)
    choice = build.op("stablehlo.if", [test], [plain.type], regions=2)
    hlo.fill_region(choice, 0, [], lambda _: [plain])
    hlo.fill_region(choice, 1, [], lambda _: [_repaired(op, positions)])
    return choice.result


def _contract(op: ir.Operation, operands: Sequence[ir.Value]) -> ir.Value:
    return build.value(op.name, operands, op.result.type, walk.attributes(op))


def _repaired(op: ir.Operation, positions: Sequence[int]) -> ir.Value:
    """Leave out what is not finite, in the elements of the result where only zeros meet it."""
    cleaned, meetings = list(op.operands), []
    for position in positions:
        own, other = op.operands[position], op.operands[1 - position]
        finite = is_finite(other)
        cleaned[1 - position] = hlo.select(finite, other, 0)
        ones = [
            hlo.convert(hlo.compare("NE", own, 0), hlo.element_type(own)),
            hlo.convert(hlo.make("not", [finite]), hlo.element_type(other)),
        ]
        meetings.append(_contract(op, ones[::-1] if position else ones))
    is_clear = hlo.compare("EQ", reduce(partial(hlo.apply, "add"), meetings), 0)
    return hlo.select(is_clear, _contract(op, cleaned), op.result)
