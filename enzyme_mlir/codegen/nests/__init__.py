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

from dataclasses import dataclass
from itertools import combinations

from mlir import ir

from enzyme_mlir.analysis.dependences import Dependences, by_function
from enzyme_mlir.analysis.dependences.loop_tree import (
    COUNTED,
    Irregular,
    Loop,
    LoopTree,
    Node,
    Statement,
    Temporary,
    bounding_range,
    statements_of,
)
from enzyme_mlir.analysis.polynomials import Polynomial, product
from enzyme_mlir.codegen.bounds.conditions import Emitter
from enzyme_mlir.codegen.loops.linalg_loops import keep_as_built
from enzyme_mlir.codegen.nests.blocking import Phase, Planner, boxes_in
from enzyme_mlir.codegen.nests.contractions import is_contraction
from enzyme_mlir.codegen.nests.emission import MINOR, Builder
from enzyme_mlir.codegen.nests.expansion import expand
from enzyme_mlir.ir import build, remarks, rewrite, types, walk
from enzyme_mlir.ir.addresses import Span, has_distinct_elements

_MAX_DEPTH, _MAX_OPS, _MAX_STATEMENTS = 8, 400, 24
_MIN_POINTS = 256
"""With fewer iterations, plain loops are over before a kernel has begun."""
_MIN_EXTENT = 16
"""Loops that are known to be shorter are better unrolled, in a loop that runs on vectors."""


def raise_contractions(module: ir.Operation) -> None:
    heights: dict[ir.Operation, int] = {}
    for op in walk.named(module, *COUNTED):
        heights[op] = heights.get(op, 0) + len(walk.body(op).arguments) - len(op.results)
        if (outer := op.parent) is not None and outer.name in COUNTED:
            heights[outer] = max(heights.get(outer, 0), heights[op])
    deep = [x for x in walk.named(module, *COUNTED) if 1 < heights[x] <= _MAX_DEPTH]
    for facts, loops in by_function(module, deep):
        plans: list[_Plan] = []
        for plan in filter(None, (_plan(loop, facts) for loop in loops)):
            inner = [x for x in plans if plan.tree.op in walk.ancestors(x.tree.op)]
            if all(x.innermost.keys() <= plan.innermost.keys() for x in inner):
                plans = [*(x for x in plans if x not in inner), plan]
        for plan in reversed(plans):  # A later one may refer to the results of an earlier one.
            plan.install()


@dataclass(frozen=True, eq=False)
class _Plan:
    tree: LoopTree
    statements: list[Statement]
    phases: list[Phase]
    temporaries: list[Temporary]
    distinct: list[ir.Value]
    """The buffers that must not overlap themselves."""
    apart: list[tuple[ir.Value, ir.Value]]

    @property
    def innermost(self) -> dict[ir.Operation, None]:
        """The loops in which a contraction is raised."""
        return {x.piece.statement.loops[-1].op: None for x in boxes_in(self.phases)}

    def install(self) -> None:
        tree, op = self.tree, self.tree.op
        raised = [x.piece.statement for x in boxes_in(self.phases)]
        depth = max(len(x.loops) for x in raised)
        minor = {x for x in self.statements if x in raised or len(x.loops) < depth}
        for loop in self.innermost:
            remarks.on_loop(loop, "raised to a contraction")
        with build.before(op):
            ivs = {x: build.cast_integer(iv, types.index()) for x, iv in tree.outer.items()}
            builder = Builder(tree.root, minor, Emitter(ivs), {}, {})
            points = product(_extents(raised[0]).values())
            tests = [build.cmpi("sge", builder.numbers.number(points), _MIN_POINTS)]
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
        op.attributes[MINOR] = ir.UnitAttr.get()
        for loop in () if self.distinct or self.apart else walk.named(op, "scf.for"):
            keep_as_built(loop)


def _plan(loop: ir.Operation, facts: Dependences) -> _Plan | None:
    if len(walk.nested(loop)) > _MAX_OPS:
        return None
    try:
        tree = LoopTree(loop, facts)
    except Irregular:
        return None
    expand(tree.root)
    statements = statements_of(tree.root)
    found = [x for x in statements if is_contraction(x) and not _is_short(x)]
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
    written = {x.buffer for node in nodes for x in node.writes}
    memory, named = facts.aliasing.memory, [x for x in used if not isinstance(x, Temporary)]
    apart = [
        (a, b)
        for a, b in combinations(named, 2)
        if written & {a, b} and memory(a).may_alias(memory(b))
    ]
    distinct = [x for x in named if x in written and x in tree.folding]
    if not all(types.is_strided(x.type) for x in named):
        return None
    return _Plan(tree, statements, phases, temporaries, distinct, apart)


def _extents(statement: Statement) -> dict[Loop, Polynomial]:
    """Return the most iterations of each loop around `statement`."""
    ranges = {x: bounding_range(x, statement.loops[:k]) for k, x in enumerate(statement.loops)}
    return {x: upper - lower for x, (lower, upper) in ranges.items()}


def _is_short(statement: Statement) -> bool:
    """Whether the loops of each sum, or all the others, are known to be short."""
    extents, output = _extents(statement), statement.last.writes[0]
    long = [x for x, n in extents.items() if n.constant is None or n.constant >= _MIN_EXTENT]
    axes = sum(any(loop.index in x.symbols for loop in long) for x in output.subscripts if x)
    return axes in (0, len(long))
