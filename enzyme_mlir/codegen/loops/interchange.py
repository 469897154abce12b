"""Loop interchange: of two loops that sum into memory, the one that walks along rows goes inside.

    for %j, for %k: d[k, j] += a[k, i] * g[i, j]   =>   for %k, for %j: the same

A loop that sums down a column is fine in a primal, whose outer loop runs on vectors. Its adjoint
stores down the column, and touches a cache line for each element.
"""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.calls import post_order
from enzyme_mlir.analysis.dependences import Dependences, by_function
from enzyme_mlir.analysis.indices import Element, is_inside, is_invariant
from enzyme_mlir.analysis.joins import LOOPS, Range, controls
from enzyme_mlir.analysis.reductions import accesses_in, additions_in
from enzyme_mlir.autodiff.tidy.invariants import hoist_invariants
from enzyme_mlir.ir import remarks, rewrite, walk

_MAX_ACCESSES = 64


def interchange_loops(module: ir.Operation) -> None:
    perfect = filter(_is_perfect, walk.named(module, "scf.for"))
    for facts, loops in by_function(module, filter(_would_gain, perfect)):
        if legal := [inner for inner in loops if _commutes(facts, _outer(inner))]:
            for inner in legal:
                remarks.on_loop(inner, "interchanged with the loop around it, to walk along rows")
                _swap(_outer(inner), inner)
            hoist_invariants(facts.aliasing.function)


def _outer(inner: ir.Operation) -> ir.Operation:
    return inner.block.owner.operation


def _is_perfect(inner: ir.Operation) -> bool:
    """Whether this innermost loop spans a rectangle with the next, which does nothing else."""
    outer = _outer(inner)
    if outer.name != "scf.for" or walk.named(inner, *LOOPS)[:-1]:
        return False
    *before, last, _ = walk.ops(inner.block)
    return (
        last == inner
        and all(not len(x.results) and not len(x.attributes) for x in (outer, inner))
        and all(not Range.of(x).is_short() for x in (outer, inner))
        and all(walk.constant_int(x.operands[2]) == 1 for x in (outer, inner))
        and outer.operands[0].type == inner.operands[0].type
        and all(behaviour.is_speculatable(op) and not len(op.regions) for op in before)
        and all(is_invariant(bound, outer) for bound in controls(inner))
    )


def _would_gain(inner: ir.Operation) -> bool:
    elements = list(map(Element.of, accesses_in(inner)))
    if len(elements) > _MAX_ACCESSES or not all(elements) or not additions_in(inner):
        return False
    rows = [_sources(x.indices[:-1], _outer(inner)) for x in elements if x]
    ours, theirs = (walk.body(loop).arguments[0] for loop in (inner, _outer(inner)))
    return sum(ours in row for row in rows) > 2 * sum(theirs in row for row in rows)


def _sources(values: list[ir.Value], loop: ir.Operation) -> list[ir.Value]:
    """Return `values`, and all from which `loop` computes them."""

    def operands(value: ir.Value) -> list[ir.Value]:
        op = walk.definer(value)
        return list(op.operands) if op is not None and is_inside(value, loop) else []

    return post_order(values, operands)


def _commutes(facts: Dependences, loop: ir.Operation) -> bool:
    """Whether iterations meet only in reductions that may be reordered."""
    return all(dependence.is_reorderable for dependence in facts.carried(loop))


def _swap(outer: ir.Operation, inner: ir.Operation) -> None:
    bounds, first = _sources(controls(inner), outer), walk.ops(walk.body(inner))[0]
    for op in walk.ops(inner.block)[:-2]:
        op.move_before(outer if any(x in bounds for x in op.results) else first)
    i, j = (walk.body(loop).arguments[0] for loop in (outer, inner))
    rewrite.substitute(inner, {i: j, j: i})
    for position, (ours, theirs) in enumerate(zip(controls(inner), controls(outer), strict=True)):
        outer.operands[position], inner.operands[position] = ours, theirs
