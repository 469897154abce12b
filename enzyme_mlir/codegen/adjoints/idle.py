"""Skips a loop of a reverse sweep when all that it would add is zero.

The operand that a `max`, `min` or `select` did not choose gets a zero adjoint. If a loop computed
that operand, as in a search for the nearest point, the adjoint of the loop has nothing to do.

    %d = arith.select %chosen, %seed, 0.0           scf.if %chosen {
    scf.for %i { %dx[%i] += %d * %p[%i] }    ==>      scf.for %i { %dx[%i] += %d * %p[%i] } }
"""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.indices import is_inside
from enzyme_mlir.analysis.reductions import accesses_in, additions_in, is_relaxed, terms_of_sum
from enzyme_mlir.autodiff.tidy.simplify import simplify
from enzyme_mlir.autodiff.tidy.zeros import is_zero
from enzyme_mlir.dialect.marks import generated_functions
from enzyme_mlir.ir import rewrite, types, walk
from enzyme_mlir.ir.loops import inits_of

Cases = frozenset[tuple[ir.Value, bool]]
"""Conditions, each with an outcome. A value is zero in every one of its cases."""

_MAX_CASES = 4


def skip_idle_loops(module: ir.Operation) -> None:
    for function in filter(_skip_in, generated_functions(module)):
        simplify(function)


def _skip_in(function: ir.Operation) -> bool:
    """Put such loops of `function` under a condition. Return whether there were any."""
    loops = walk.named(function, "scf.for")
    if not loops or not walk.named(function, "arith.select"):
        return False
    cases: dict[ir.Value, Cases] = {}
    for op in walk.nested(function):
        if len(op.results) == 1 and 0 < len(found := _cases(op, cases)) <= _MAX_CASES:
            cases[op.result] = found
    guarded: set[ir.Operation] = set()
    for loop in reversed(loops) if cases else ():
        if guarded.isdisjoint(walk.ancestors(loop)) and (case := _idle_case(loop, cases)):
            guarded.add(loop)
            inits = inits_of(loop)
            rewrite.make_conditional(loop, case[0], not case[1], inits.copy)
    return bool(guarded)


def _cases(op: ir.Operation, cases: dict[ir.Value, Cases]) -> Cases:
    known = [cases.get(operand, Cases()) for operand in op.operands]
    if op.name == "arith.select":
        condition, first, second = op.operands
        scalar = condition.type == types.integer(1)
        if is_zero(first) or is_zero(second):
            own = [(condition, is_zero(first))] if scalar else []
            return known[1].union(known[2], own)
        return known[1] & known[2]
    if op.name in ("arith.negf", "enzyme.broadcast"):
        return known[0]
    if not any(known) or not is_relaxed(op):
        return Cases()
    if op.name in ("arith.addf", "arith.subf"):
        return known[0] & known[1]
    return {"arith.mulf": known[0] | known[-1], "arith.divf": known[0]}.get(op.name, Cases())


def _idle_case(loop: ir.Operation, cases: dict[ir.Value, Cases]) -> tuple[ir.Value, bool] | None:
    additions = additions_in(loop)
    stores = {addition.store for addition in additions}
    if any(op.name not in behaviour.LOADS and op not in stores for op in accesses_in(loop)):
        return None
    terms = [addition.step.term for addition in additions]
    for position in range(len(loop.results)):
        added = terms_of_sum(loop, position)
        if added is None:
            return None
        terms += added
    common = Cases.intersection(*(cases.get(x, Cases()) for x in terms)) if terms else Cases()
    outside = [case for case in common if not is_inside(case[0], loop)]
    # Sets have no order, and the output must not vary from run to run.
    return min(outside, key=lambda case: (case[0].get_name(), case[1]), default=None)
