"""Raises the contractions in loop nests to `linalg.generic`, which has kernels for them.

    for i                                      if the sizes are large enough
      for j: c[i, j] *= 0.5                      for i, j: c[i, j] *= 0.5
      for k, j                           =>      linalg.generic: c[i, j] += a[i, k] * b[k, j]
        c[i, j] += a[i, k] * b[k, j]           else the nest as it was

That serves products of matrices and tensors however their loops are ordered, filters, triangular
products, factorizations in place, and the tangents and adjoints of all those. No sum changes its
order unless its flags allow that.

A nest of short static loops, as for one element of a mesh, is too small for a kernel. Each of its
sums gets loops of its own instead, the innermost along rows, which `loops/short` makes one vector.

| Module          | Job                                                          |
| `rearrangement` | From IR to a loop tree, and back behind tests at run time    |
| `expansion`     | Gives scalars and scratch a place for each iteration         |
| `recognition`   | Says which statements are contractions                       |
| `distribution`  | Orders the pieces of a nest into phases                      |
| `blocking`      | Cuts triangular nests until their contractions lie in boxes  |
| `interchange`   | Another plan, for nests that walk down columns               |
| `emission`      | Builds the loops of a plan                                   |
| `boxes`         | Builds its generics                                          |
"""

from __future__ import annotations

from itertools import takewhile
from typing import NamedTuple

from mlir import ir

from enzyme_mlir.analysis.dependences import Dependences, by_function
from enzyme_mlir.analysis.dependences.loop_tree import (
    Irregular,
    Loop,
    Statement,
    Temporary,
    bounding_box,
)
from enzyme_mlir.analysis.dependences.tree_reader import COUNTED
from enzyme_mlir.analysis.polynomials import Polynomial, product
from enzyme_mlir.analysis.reductions import SUM
from enzyme_mlir.codegen.nests.blocking import Planner
from enzyme_mlir.codegen.nests.boxes import Number
from enzyme_mlir.codegen.nests.loop_distribution import Phase, boxes_in
from enzyme_mlir.codegen.nests.rearrangement import Nest, Version, install
from enzyme_mlir.codegen.nests.recognition import is_contraction, row_loop
from enzyme_mlir.ir import build, remarks, walk

_MAX_DEPTH = 8
_MIN_POINTS = 256
"""With fewer iterations, plain loops are over before a kernel has begun."""
_MIN_FOLDED_TERMS = 96
"""Shorter sums that are folded at once are better left in an outer loop that runs on vectors."""
_MIN_EXTENT = 16
"""Loops that are known to be shorter get no kernel."""


def raise_contractions(module: ir.Operation) -> None:
    heights: dict[ir.Operation, int] = {}
    for op in walk.named(module, *COUNTED):
        heights[op] = heights.get(op, 0) + len(walk.body(op).arguments) - len(op.results)
        if (outer := op.parent) is not None and outer.name in COUNTED:
            heights[outer] = max(heights.get(outer, 0), heights[op])
    deep = [x for x in walk.named(module, *COUNTED) if 1 < heights[x] <= _MAX_DEPTH]
    for facts, loops in by_function(deep):
        plans: list[_Plan] = []
        for plan in filter(None, (_plan(loop, facts) for loop in loops)):
            # An outer loop gives a kernel more to reuse, if it loses none that its inner ones have.
            inner = list(takewhile(plan.holds, reversed(plans)))
            if all(x.innermost.keys() <= plan.innermost.keys() for x in inner):
                plans[len(plans) - len(inner) :] = [plan]
        install(facts.aliasing.function, [plan.version() for plan in plans])


class _Plan(NamedTuple):
    nest: Nest
    phases: list[Phase]

    @property
    def innermost(self) -> dict[ir.Operation, None]:
        """The loops in which a contraction is raised."""
        return {x.piece.statement.loops[-1].op: None for x in boxes_in(self.phases)}

    def holds(self, other: _Plan) -> bool:
        return self.nest.op in walk.ancestors(other.nest.op)

    def version(self) -> Version:
        raised = [x.piece.statement for x in boxes_in(self.phases)]
        depth = max(len(x.loops) for x in raised)
        minor = [x for x in self.nest.statements if x in raised or len(x.loops) < depth]

        folded = [x for x in raised if any(_folds(y, x) for y in self.nest.statements)]

        def pays(number: Number) -> list[ir.Value]:
            if folded and not any(map(row_loop, raised)):
                return [build.cmpi("sge", number(_terms(x)), _MIN_FOLDED_TERMS) for x in folded]
            boxes = dict.fromkeys(tuple(_extents(x).values()) for x in raised)
            counts = ((build.arith("maxsi", number(x), 0) for x in box) for box in boxes)
            tests = (build.cmpi("uge", build.product(x), _MIN_POINTS) for x in counts)
            return [] if any(map(row_loop, raised)) else [build.any_of(tests)]

        for loop, row in dict.fromkeys((x.loops[-1].op, bool(row_loop(x))) for x in raised):
            remarks.on_loop(loop, "summed along short rows" if row else "raised to a contraction")
        return self.nest.version(self.phases, minor, pays, is_rare=not folded)


def _plan(loop: ir.Operation, facts: Dependences) -> _Plan | None:
    found = []
    try:
        nest = Nest(loop, facts)
        if not (found := [x for x in nest.statements if _gains(x)]):
            return None
        phases = Planner(nest.statements, found).plan(bool(nest.expanded))
        if not any(boxes_in(phases)):
            raise Irregular("its iterations depend on one another")
    except Irregular as reason:
        if found:
            remarks.on_loop(loop, f"not raised to a contraction: {reason}")
        return None
    return _Plan(nest, phases)


def _gains(statement: Statement) -> bool:
    return bool(row_loop(statement)) or (is_contraction(statement) and not _is_short(statement))


def _extents(statement: Statement) -> dict[Loop, Polynomial]:
    """Return the most iterations of each loop around `statement`."""
    pairs = zip(statement.loops, bounding_box(statement.loops), strict=True)
    return {loop: upper - lower for loop, (lower, upper) in pairs}


def _terms(statement: Statement) -> Polynomial:
    """Return the most terms of one sum."""
    output = statement.last.writes[0]
    return product(n for loop, n in _extents(statement).items() if not output.varies_with(loop))


def _folds(statement: Statement, sums: Statement) -> bool:
    """Whether it takes in `sums` one by one, which the program never stored, as a search does."""
    kept, step = sums.last.writes[0].buffer, statement.step
    if statement is sums or statement.total is None or not isinstance(kept, Temporary):
        return False
    is_vectorized = step is not None and step.kind is SUM and step.is_reorderable
    is_serial = not is_vectorized and not statement.last.writes[0].varies_with(statement.loops[-1])
    return is_serial and any(x.buffer is kept for node in statement.sites for x in node.reads)


def _is_short(statement: Statement) -> bool:
    """Whether the loops of each sum, or all the others, are known to be short."""
    extents, output = _extents(statement), statement.last.writes[0]
    long = [x for x, n in extents.items() if n.constant is None or n.constant >= _MIN_EXTENT]
    axes = sum(any(loop.index in x.symbols for loop in long) for x in output.subscripts if x)
    return axes in (0, len(long))
