"""Recognizes the statements that are contractions, and builds a box of one as a `linalg.generic`.

    for i, k, j in a box                         linalg.generic (i, k, j)
      c[i, j] += 1.5 * a[i, k] * b[k, j]   =>      on the subviews of c, a and b that it touches

The generic has the loops in their order, so that each element sees the same operations as before.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import permutations

from mlir import ir

from enzyme_mlir.analysis.dependences.loop_tree import Load, Loop, Node, Place, Statement
from enzyme_mlir.analysis.polynomials import ONE, Polynomial
from enzyme_mlir.analysis.reductions import SUM, is_relaxed
from enzyme_mlir.codegen import simd
from enzyme_mlir.ir import build, linalg, types, walk
from enzyme_mlir.ir.buffers import Slice
from enzyme_mlir.ir.linalg import Operand

MIN_DEPTH = 3
"""With fewer loops, some operand has an element for each iteration, and nothing is gained."""

_MAX_OPS = 8
_CHEAP = {"enzyme.broadcast", "math.fma", "math.absf"} | {
    f"arith.{name}"
    for name in "constant addf subf mulf negf minimumf maximumf cmpf select extf addi muli".split()
}

Locate = Callable[[Place], tuple[ir.Value, list[Polynomial]]]
"""Gives the buffer in the IR that holds a place, and the subscripts there."""


def is_cheap(node: Node) -> bool:
    """Whether this is arithmetic that vectors do at full speed."""
    return type(node) is Node and node.op.name in _CHEAP


@dataclass(frozen=True)
class Contraction:
    """An update of one element by cheap arithmetic, whose iterations share their inputs."""

    statement: Statement
    rows: Loop
    columns: Loop
    """Two loops over the output, of which no input varies with both."""

    @staticmethod
    def of(statement: Statement) -> Contraction | None:
        *nodes, store = statement.sites
        loads, loops = [x for x in nodes if isinstance(x, Load)], statement.loops
        arithmetic = [x for x in nodes if x not in loads]
        if statement.total is None or not all(map(is_cheap, arithmetic)):
            return None
        if sum(x.op.name != "enzyme.broadcast" for x in arithmetic) > _MAX_OPS:
            return None
        if not _is_scalarizable(statement):
            return None
        inputs = [x.reads[0] for x in loads if x is not statement.total]
        output = store.writes[0]
        parallel = [x for x in loops if output.varies_with(x)]
        reduced = [x for x in loops if x not in parallel]
        is_ordered = statement.step is None or not statement.step.is_reorderable
        if not reduced or (is_ordered and any(x.is_reversed for x in reduced)):
            return None
        axes = [_slopes(x, loops) for place in (output, *inputs) for x in place.subscripts]
        alone = [axis.index(1) for axis in axes if sum(axis) == 1 and min(axis) >= 0]
        own = axes[: len(output.subscripts)]
        if min(map(min, axes), default=0) < 0 or len(set(alone)) != len(loops):
            return None
        if any(sum(axis) > 1 for axis in own) or sum(map(sum, own)) != len(parallel):
            return None
        for rows, columns in permutations(parallel, 2):
            if not any(x.varies_with(rows) and x.varies_with(columns) for x in inputs):
                return Contraction(statement, rows, columns)
        return None

    def build(
        self,
        firsts: Sequence[Polynomial],
        counts: Sequence[Polynomial],
        locate: Locate,
        number: Callable[[Polynomial], ir.Value],
    ) -> None:
        """Build the iterations in a box that is not empty."""
        statement, loops = self.statement, self.statement.loops
        store, total = statement.last, statement.total
        assert total is not None
        lanes = types.shape(store.operands[0].type)
        rank = len(loops) + len(lanes)

        def operand(load: Node) -> Operand:
            buffer, subscripts = locate(load.reads[0])
            own = types.shape(load.results[0].type)
            part = Slice.whole(own)
            indices: list[ir.AffineExpr] = [ir.AffineExpr.get_dim(rank - 1) for _ in own]
            for first in subscripts:
                size = ONE
                index: ir.AffineExpr = ir.AffineExpr.get_constant(0)
                for depth, slope in enumerate(_slopes(first, loops)):
                    first = first.substitute(loops[depth].index, firsts[depth])
                    size += (counts[depth] - 1) * slope
                    index += ir.AffineExpr.get_dim(depth) * slope
                part.offsets.append(number(first))
                part.sizes.append(1 if size == ONE else number(size))
                part.strides.append(1)
                indices.append(index)
            return Operand(part.view(buffer), ir.AffineMap.get(rank, 0, indices))

        for term in _terms(statement) if lanes else [None]:
            loads = [x for x in _slice(statement, term) if isinstance(x, Load) and x is not total]
            body = partial(_on_scalars, statement, term, [*loads, total])
            linalg.create(list(map(operand, loads)), [operand(total)], body)


def _slopes(subscript: Polynomial | None, loops: Sequence[Loop]) -> list[int]:
    assert subscript is not None
    return [subscript.terms.get((x.index,), 0) for x in loops]


def _is_scalarizable(statement: Statement) -> bool:
    """Whether each value is a number, or has the lanes of the result and comes from a node."""
    own = {x for node in statement.sites if node.operands or node.reads for x in node.results}
    lanes = types.shape(statement.last.operands[0].type)
    return all(
        simd.is_scalar(x.type) or (x in own and types.shape(x.type) == lanes != [])
        for node in statement.sites
        for x in (*node.operands, *node.results)
    )


def _terms(statement: Statement) -> list[ir.Value | None]:
    """Return the terms that a sum which may be reordered takes in at once, or else None.

    In `dc += da * b + a * db`, the lanes of one term are shared by columns, of the other by rows.
    """
    step, own = statement.step, {x.op for x in statement.sites if is_cheap(x)}
    if step is None or step.kind is not SUM or not step.is_reorderable:
        return [None]
    found, pending = list[ir.Value | None](), [step.term]
    while pending:
        op = walk.definer(term := pending.pop())
        if op is not None and op in own and op.name == SUM.name and is_relaxed(op):
            pending += op.operands
        else:
            found.append(term)
    return found


def _slice(statement: Statement, term: ir.Value | None) -> list[Node]:
    """Return the nodes that compute `term`, or what the statement stores."""
    needed, found = {statement.last.operands[0] if term is None else term}, []
    for node in reversed(statement.sites):
        if not needed.isdisjoint(node.results):
            needed.difference_update(node.results)
            needed.update(node.operands)
            found.append(node)
    return found[::-1]


def _on_scalars(
    statement: Statement, term: ir.Value | None, loads: Sequence[Node], elements: list[ir.Value]
) -> list[ir.Value]:
    """Build the new total of one lane."""
    values = {load.results[0]: x for load, x in zip(loads, elements, strict=True)}

    def compute(op: ir.Operation, operands: Sequence[ir.Value]) -> ir.Value:
        scalars = [values.get(x, x) for x in operands]
        if op.name == "enzyme.broadcast":
            return scalars[0]
        with op.location:
            return build.value(op.name, scalars, types.element(op.result.type), walk.attributes(op))

    for node in filter(is_cheap, _slice(statement, term)):
        values[node.op.result] = compute(node.op, node.operands)
    if term is None or (step := statement.step) is None:
        return [values[statement.last.operands[0]]]
    return [compute(step.op, [step.total, term])]
