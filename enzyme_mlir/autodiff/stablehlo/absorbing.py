"""Contractions in which the zeros of a derivative absorb the other operand's infinities and NaNs.

A `dot_general` or a `convolution` has no place for a guard inside. It is marked instead, which its
tangents and batches inherit. Last of all it gets a slow path, for numbers that are not finite. A
small one becomes guarded products and their sum.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import compress

from mlir import ir

from enzyme_mlir.analysis.choices import ABSORBING
from enzyme_mlir.autodiff.guards import guard, without_nan
from enzyme_mlir.ir import build, hlo, rewrite, types, walk
from enzyme_mlir.ir.hlo_dimensions import Dot

CONTRACTIONS = ("stablehlo.convolution", "stablehlo.dot_general")
_FEW_PRODUCTS = 1024
"""A branch costs as much as so many products, and keeps XLA from making one kernel of a loop."""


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
                rewrite.redirect(uses, [(_termwise if _is_small(op) else _checked)(op, positions)])


def _is_small(op: ir.Operation) -> bool:
    """Whether it is a `dot_general` that costs less as products and a sum than with a branch."""
    if op.name != "stablehlo.dot_general" or any(map(_is_narrow, [*op.operands, op.result])):
        return False
    dot, left = Dot.of(op), hlo.shape(op.operands[0])
    length = math.prod(left[axis] for axis in dot.left_summed)
    each = math.prod(hlo.shape(op.result)[len(dot.left_batch) :])
    return length == 1 or each * length <= _FEW_PRODUCTS


def _is_narrow(x: ir.Value) -> bool:
    element = hlo.element_type(x)
    return isinstance(element, ir.FloatType) and element.width < 32


def _termwise(op: ir.Operation, positions: Sequence[int]) -> ir.Value:
    dot, rank = Dot.of(op), hlo.rank(op.result)
    extents = hlo.shape(op.result) + [hlo.shape(op.operands[0])[x] for x in dot.left_summed]
    batch, summed = range(len(dot.left_batch)), range(rank, len(extents))
    left_free, right_free = dot.free(*op.operands)
    middle = len(batch) + len(left_free)
    sides = [
        (dot.left_batch + left_free + dot.left_summed, [*range(middle), *summed]),
        (dot.right_batch + right_free + dot.right_summed, [*batch, *range(middle, len(extents))]),
    ]
    factors = [
        hlo.broadcast(
            hlo.transpose(hlo.convert(x, hlo.element_type(op.result)), order), extents, axes
        )
        for x, (order, axes) in zip(op.operands, sides, strict=True)
    ]
    terms = hlo.apply("multiply", *factors)
    for position in positions:
        terms = guard(factors[position], terms)
    return hlo.reduce(terms, summed)


def version_loops(function: ir.Operation) -> None:
    """Run a loop without its slow paths, and again with them if its results are not finite.

    That spares each iteration its tests and branches. The loops must have no effect or collective.
    """
    for loop in walk.ops(walk.body(function)):
        if loop.name != "stablehlo.while" or not _with_slow_paths(loop):
            continue
        uses, results = rewrite.uses_of(loop), list(loop.results)
        used = list(map(walk.is_used, results))
        with build.before(loop):
            plain = rewrite.clone(loop, {})
            for op in _with_slow_paths(plain):
                del op.attributes[ABSORBING]
            given = list(compress(plain.results, used))
            floats = [x for x in given if types.is_differentiable(x.type)]
            slow = partial(_moved, loop, list(compress(results, used)))
            rewrite.redirect(list(compress(uses, used)), _unless_finite(floats, given, slow))


def _with_slow_paths(root: ir.Operation) -> list[ir.Operation]:
    return [op for op in walk.named(root, *CONTRACTIONS) if absorbing(op) and not _is_small(op)]


def _moved(op: ir.Operation, results: list[ir.Value]) -> list[ir.Value]:
    rewrite.move_here(op)
    return results


def _checked(op: ir.Operation, positions: Sequence[int]) -> ir.Value:
    """A partitioner most likely keeps a whole copy of the smaller tensor, whose test then needs no
    collective.
    """
    plain = op.result
    suspects = [plain, op.operands[1 - positions[0]]] if len(positions) == 1 else [plain]
    tested = min(suspects, key=lambda x: math.prod(hlo.shape(x)))
    return _unless_finite([tested], [plain], lambda: [_repaired(op, positions)])[0]


def _unless_finite(
    tested: Sequence[ir.Value], plain: list[ir.Value], slow: Callable[[], list[ir.Value]]
) -> list[ir.Value]:
    """A partitioner gathers the results of an `if`, but not those of a `case`.

    XLA sums numbers several times faster than it reduces booleans.
    """
    wide = (hlo.convert(x, ir.F32Type.get()) if _is_narrow(x) else x for x in tested)
    tests = [is_finite(hlo.reduce(x, range(hlo.rank(x)))) for x in wide]
    test = reduce(partial(hlo.apply, "and"), tests or [hlo.scalar(1, types.integer(1))])
    index = hlo.convert(test, types.integer(32))
    choice = build.op("stablehlo.case", [index], [x.type for x in plain], regions=2)
    hlo.fill_region(choice, 0, [], lambda _: slow())
    hlo.fill_region(choice, 1, [], lambda _: plain)
    return list(choice.results)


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
