"""Index-set splitting: a loop is cut at the one iteration in which two of its accesses meet.

    for j < n:                                    for j < k:       the body
      p[i, j] = min(p[i, j], p[i, k] + ..)   =>   if 0 <= k < n:   the body, for j = k
                                                  for k < j < n:   the body

That helps a loop which sweeps a row and also uses one element of it, as in shortest paths, a pivot
step or a relaxation. Both parts can keep that element in a register, and may then be vectorized.
"""

from __future__ import annotations

from itertools import product

from mlir import ir

from enzyme_mlir.analysis.dependences import Dependences, by_function
from enzyme_mlir.analysis.extrema import builder_for, can_build
from enzyme_mlir.analysis.indices import Element, is_inside
from enzyme_mlir.analysis.loop_candidates import ELEMENT_ACCESSES, has_only, row_loops
from enzyme_mlir.analysis.polynomials import ONE, ZERO, Polynomial
from enzyme_mlir.analysis.reductions import accesses_in, commuting_additions
from enzyme_mlir.ir import build, remarks, rewrite, walk
from enzyme_mlir.ir.loops import restrict

_MAX_PAIRS = 32


def split_index_sets(module: ir.Operation) -> None:
    pairs = {x: _pairs(x) for x in row_loops(module) if has_only(x, ELEMENT_ACCESSES)}
    for facts, loops in by_function(x for x in pairs if 0 < len(pairs[x]) <= _MAX_PAIRS):
        found = {loop: {_meeting(facts, loop, *x) for x in pairs[loop]} - {None} for loop in loops}
        for loop, points in found.items():
            if len(points) == 1 and (point := points.pop()) is not None:
                remarks.on_loop(loop, "split at the one iteration in which two accesses meet")
                with build.before(loop):
                    _split(loop, builder_for(facts.model, loop.block, [point]).number(point))


def _pairs(loop: ir.Operation) -> list[tuple[ir.Operation, ir.Operation]]:
    """Return each fixed access with the moving ones to its buffer, where their order matters."""
    elements = {op: x for op in accesses_in(loop) if (x := Element.of(op))}
    moving = [op for op, x in elements.items() if any(is_inside(i, loop) for i in x.indices)]
    sums = {op for x in commuting_additions(loop) for op in (x.load, x.store)}
    return [
        (a, b)
        for a, b in product((op for op in elements if op not in moving), moving)
        if elements[a].buffer == elements[b].buffer
        if len(a.results) + len(b.results) < 2 and not sums.issuperset((a, b))
    ]


def _meeting(
    facts: Dependences, loop: ir.Operation, fixed: ir.Operation, moving: ir.Operation
) -> Polynomial | None:
    """Return the only iteration in which two accesses can touch one element, if there is one."""
    (iv,) = facts.model.scope(walk.body(loop)).ivs.values()
    ours, theirs = (
        next(iter(facts.accesses_in(x)[0].subscripts.values())) for x in (fixed, moving)
    )
    gaps = {a - b for a, b in zip(ours, theirs, strict=True)} - {ZERO}
    if len(gaps) != 1 or (slope := (gap := gaps.pop()).slope(iv.symbols[0])) not in (ONE, -ONE):
        return None
    point = iv - gap if slope == ONE else iv + gap
    is_known = point.depth < iv.depth and can_build(point, loop)
    return point if is_known and not facts.are_apart([fixed], [moving], loop) else None


def _split(loop: ir.Operation, point: ir.Value) -> None:
    lower, upper = loop.operands[:2]
    end = build.arith("minsi", upper, point)
    carries = list(restrict(rewrite.clone(loop, {}), upper=end).results)
    runs = build.all_of([build.cmpi("sle", lower, point), build.cmpi("slt", point, upper)])
    once = build.if_else(
        runs, lambda: rewrite.clone_block(walk.body(loop), [point, *carries]), lambda: carries
    )
    rest = build.arith("maxsi", lower, build.arith("addi", end, 1))
    restrict(loop, rest, inits=list(once.results))
