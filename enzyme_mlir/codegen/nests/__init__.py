"""Raises the contractions in loop nests to `linalg.generic`, which has kernels for them.

    for i                                      if the sizes are large enough
      for j: c[i, j] *= 0.5                      for i, j: c[i, j] *= 0.5
      for k, j                           =>      linalg.generic: c[i, j] += a[i, k] * b[k, j]
        c[i, j] += a[i, k] * b[k, j]           else the nest as it was

That serves products of matrices and tensors however their loops are ordered, triangular products,
factorizations in place, and the tangents and adjoints of all those. No sum changes its order
unless its flags allow that.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations

from mlir import ir

from enzyme_mlir.analysis.dependences import Dependences, by_function
from enzyme_mlir.analysis.dependences.loop_tree import (
    COUNTED,
    Irregular,
    LoopTree,
    Node,
    Statement,
    Temporary,
    bounding_range,
    statements_of,
)
from enzyme_mlir.analysis.polynomials import Polynomial
from enzyme_mlir.codegen.bounds.conditions import Emitter
from enzyme_mlir.codegen.nests import emission
from enzyme_mlir.codegen.nests.blocking import Blocks, Phase, Planner, boxes_in
from enzyme_mlir.codegen.nests.contractions import MIN_DEPTH, Contraction
from enzyme_mlir.codegen.nests.emission import Builder
from enzyme_mlir.codegen.nests.expansion import expand
from enzyme_mlir.ir import build, remarks, rewrite, types, walk
from enzyme_mlir.ir.addresses import Span, has_distinct_elements

_MAX_DEPTH, _MAX_OPS, _MAX_STATEMENTS = 8, 400, 24
_MIN_EXTENT = 12
"""With fewer rows, columns or terms, most of a register tile would be idle."""


def raise_contractions(module: ir.Operation) -> None:
    heights: dict[ir.Operation, int] = {}
    for op in walk.named(module, *COUNTED):
        heights[op] = heights.get(op, 0) + len(walk.body(op).arguments) - len(op.results)
        if (outer := op.parent) is not None and outer.name in COUNTED:
            heights[outer] = max(heights.get(outer, 0), heights[op])
    deep = [x for x in walk.named(module, *COUNTED) if MIN_DEPTH <= heights[x] <= _MAX_DEPTH]
    for facts, loops in by_function(module, deep):
        # The innermost nest that holds a contraction needs the least room, and has no time loop.
        plans, taken = [], set[ir.Operation]()
        for loop in loops:
            if loop not in taken and (plan := _plan(loop, facts)) is not None:
                plans.append(plan)
                taken.update(walk.ancestors(loop))
        for plan in reversed(plans):  # A later one may refer to the results of an earlier one.
            plan.install()


@dataclass(frozen=True)
class _Plan:
    tree: LoopTree
    statements: list[Statement]
    phases: list[Phase]
    temporaries: list[Temporary]
    needs: list[Polynomial]
    """None of these may be negative, or the sizes are too small."""
    distinct: list[ir.Value]
    """The buffers that must not overlap themselves."""
    apart: list[tuple[ir.Value, ir.Value]]

    def install(self) -> None:
        tree, op = self.tree, self.tree.op
        raised = [x.piece.statement for x in boxes_in(self.phases)]
        minor = {x for x in self.statements if x in raised or len(x.loops) < MIN_DEPTH}
        for loop in dict.fromkeys(x.loops[-1].op for x in raised):
            remarks.on_loop(loop, "raised to a contraction, if its sizes are large enough")
        with build.before(op):
            ivs = {x: build.cast_integer(iv, types.index()) for x, iv in tree.outer.items()}
            builder = Builder(tree.root, minor, Emitter(ivs), {}, {})
            tests = [build.cmpi("sge", builder.numbers.number(x), 0) for x in self.needs]
            tests += map(has_distinct_elements, self.distinct)
            tests += [Span.of(a).is_apart_from(Span.of(b)) for a, b in self.apart]
            holds = build.all_of(tests)

        def rearranged() -> list[ir.Value]:
            builder.declare([x for x in self.temporaries if not x.loops])
            for init in tree.before:
                builder.node(init)
            builder.phases(self.phases, [x for x in self.temporaries if x.loops])
            for result in tree.after:
                builder.node(result)
            return [builder.values[x] for x in op.results]

        rewrite.make_conditional(op, holds, False, rearranged)
        op.attributes[emission.MINOR] = ir.UnitAttr.get()


def _plan(loop: ir.Operation, facts: Dependences) -> _Plan | None:
    if len(walk.nested(loop)) > _MAX_OPS:
        return None
    try:
        tree = LoopTree(loop, facts)
    except Irregular:
        return None
    expand(tree.root)
    statements = statements_of(tree.root)
    found = [x for x in map(Contraction.of, statements) if x and _may_hold(_needs(x))]
    if not found or len(statements) > _MAX_STATEMENTS:
        return None
    nodes: list[Node] = [*tree.before, *(x for each in statements for x in each.sites), *tree.after]
    used = list(dict.fromkeys(x.buffer for node in nodes for x in (*node.reads, *node.writes)))
    temporaries = [x for x in used if isinstance(x, Temporary)]
    try:
        phases = Planner(statements, found).plan(any(x.loops for x in temporaries))
        if not any(boxes_in(phases)):
            raise Irregular("its iterations depend on one another")
    except Irregular as reason:
        remarks.on_loop(loop, f"not raised to a contraction: {reason}")
        return None
    needs = [x for box in boxes_in(phases) for x in _needs(box.contraction)]
    needs += _edge_needs(phases)
    written = {x.buffer for node in nodes for x in node.writes}
    memory, named = facts.aliasing.memory, [x for x in used if not isinstance(x, Temporary)]
    apart = [
        (a, b)
        for a, b in combinations(named, 2)
        if written & {a, b} and memory(a).may_alias(memory(b))
    ]
    distinct = [x for x in named if x in written and x in tree.folding]
    if not _may_hold(needs) or not all(types.is_strided(x.type) for x in named):
        return None
    return _Plan(tree, statements, phases, temporaries, list(dict.fromkeys(needs)), distinct, apart)


def _needs(contraction: Contraction) -> list[Polynomial]:
    """Return how far the rows, the columns and the terms of each sum exceed the least that pay."""
    loops, output = contraction.statement.loops, contraction.statement.last.writes[0]
    ranges = {x: bounding_range(x, loops[:depth]) for depth, x in enumerate(loops)}
    extents = {x: upper - lower for x, (lower, upper) in ranges.items()}
    terms = Polynomial.of(1)
    for loop in loops:
        terms *= 1 if output.varies_with(loop) else extents[loop]
    return [
        x - _MIN_EXTENT for x in (extents[contraction.rows], extents[contraction.columns], terms)
    ]


def _edge_needs(phases: Sequence[Phase]) -> Iterator[Polynomial]:
    for phase in phases:
        if isinstance(phase, Blocks) and phase.has_edges:
            yield phase.whole.uppers[0] - phase.whole.lowers[0] - 2 * emission.EDGE


def _may_hold(needs: Sequence[Polynomial]) -> bool:
    return all((x.constant or 0) >= 0 for x in needs)
