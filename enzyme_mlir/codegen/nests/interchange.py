"""Loop interchange: where two loops sum into memory, the one that walks along rows goes inside.

    for j                                    for k, j: r[j] += d[k, j] * q[k]
      for k: r[j] += d[k, j] * q[k]    =>    for k, j: d[k, j] += r[j] * q[k]
      for k: d[k, j] += r[j] * q[k]

A loop that sums down a column is fine in a primal, whose outer loop runs on vectors and threads.
Its adjoint stores down the column, and touches a cache line for each element. So does the edge of a
blocked nest. The outer loop is distributed first, and what it keeps in a scalar gets a row.
"""

from __future__ import annotations

from collections.abc import Container
from itertools import product

from mlir import ir

from enzyme_mlir.analysis.dependences import Dependences, by_function
from enzyme_mlir.analysis.dependences.loop_tree import Irregular
from enzyme_mlir.analysis.dependences.relations import Bounds, Piece, Relations
from enzyme_mlir.analysis.indices import Element
from enzyme_mlir.analysis.joins import LOOPS, Range
from enzyme_mlir.analysis.reductions import accesses_in, additions_in
from enzyme_mlir.autodiff.iterations import slice_of
from enzyme_mlir.codegen.nests.loop_distribution import (
    Blocks,
    Interchanged,
    Loops,
    Phase,
    any_block,
    components,
)
from enzyme_mlir.codegen.nests.rearrangement import Nest, Version, install
from enzyme_mlir.ir import remarks, walk
from enzyme_mlir.ir.loops import is_innermost, is_kept_as_built, is_minor

_MAX_ACCESSES = 64


def interchange_loops(module: ir.Operation) -> None:
    inner = dict.fromkeys(filter(_walks_columns, walk.named(module, "scf.for")))
    wanting = dict.fromkeys(_outer(x) for x in inner if additions_in(x) or is_minor(x))
    outer = list(filter(_is_two_deep, wanting))
    for facts, loops in by_function(outer):
        plans = [plan for loop in loops if (plan := _plan(loop, facts, inner))]
        install(facts.aliasing.function, [_version(*plan) for plan in plans])


def _version(nest: Nest, phases: list[Phase]) -> Version:
    return nest.version(phases, nest.statements if is_minor(nest.op) else ())


def _outer(inner: ir.Operation) -> ir.Operation:
    return inner.block.owner.operation


def _is_two_deep(outer: ir.Operation) -> bool:
    return all(_outer(x) == outer for x in walk.named(outer, *LOOPS)[:-1])


def _walks_columns(inner: ir.Operation) -> bool:
    outer = _outer(inner)
    if outer.name != "scf.for" or is_kept_as_built(inner) or not is_innermost(inner):
        return False
    elements = list(map(Element.of, accesses_in(inner)))
    if any(Range.of(x).is_short() for x in (outer, inner)) or len(elements) > _MAX_ACCESSES:
        return False
    if not all(elements):
        return False
    rows = [slice_of(x.indices[:-1], outer) for x in elements if x]
    ours, theirs = (walk.body(loop).arguments[0] for loop in (inner, outer))
    return sum(ours in row for row in rows) > 2 * sum(theirs in row for row in rows)


def _plan(
    loop: ir.Operation, facts: Dependences, wanted: Container[ir.Operation]
) -> tuple[Nest, list[Phase]] | None:
    try:
        nest = Nest(loop, facts)
        root = nest.statements[0].loops[0]
        bounds = any_block() if nest.expanded else Bounds.of(root)
        pieces = [Piece(x, (bounds, *map(Bounds.of, x.loops[1:]))) for x in nest.statements]
        phases = _phases(pieces, Relations(nest.statements), wanted)
    except Irregular:
        return None
    turned = [x.pieces[0].statement.loops[1] for x in phases if isinstance(x, Interchanged)]
    if not turned:
        return None
    for inner in dict.fromkeys(turned):
        remarks.on_loop(inner.op, "interchanged with the loop around it, to walk along rows")
    return nest, [Blocks(root, Bounds.of(root), bounds, False, phases)] if nest.expanded else phases


def _phases(
    pieces: list[Piece], relations: Relations, wanted: Container[ir.Operation]
) -> list[Phase]:
    def can_turn(group: list[Piece]) -> bool:
        outer, *inner = loops = group[0].statement.loops
        if not inner or inner[0].op not in wanted or any(x.statement.loops != loops for x in group):
            return False
        # What is loaded outside the inner loop will be loaded again in each of its iterations.
        sites = [x for piece in group for x in piece.statement.sites.items()]
        early = {x.buffer for node, site in sites if site.loops != loops for x in node.reads}
        return (
            all(outer.index not in x.symbols for x in (inner[0].lower, inner[0].upper))
            and early.isdisjoint(x.buffer for node, _ in sites for x in node.writes)
            and not any(relations.runs_against(a, b, 1) for a, b in product(group, repeat=2))
        )

    phases: list[Loops | Interchanged] = []
    for component in components(pieces, relations, lambda _: False):
        kind = Interchanged if can_turn(component) else Loops
        last = phases[-1] if phases else None
        if isinstance(last, kind) and (kind is Loops or can_turn(last.pieces + component)):
            last.pieces.extend(component)
        else:
            phases.append(kind(component))
    return list(phases)
