"""Recognizes the statements that a `linalg.generic` can express and a tiled kernel speeds up.

c[i, j] += a[i, k] * b[k, j]    is a contraction
y[i] += a[i, k] * x[k]          is none, since it uses each element of `a` once
y[i + k] += w[k] * x[i]         is one if its sum may be reordered
"""

from __future__ import annotations

import numpy as np
from mlir import ir
from numpy.typing import NDArray

from enzyme_mlir.analysis.dependences.loop_tree import Load, Loop, Node, Place, Statement, Temporary
from enzyme_mlir.analysis.reductions import SUM
from enzyme_mlir.codegen import simd
from enzyme_mlir.ir import types

Slopes = NDArray[np.int64]
"""For each axis of a place, how far a step of each loop moves along it."""

_SMALL_COUNTS, _MIN_ROW = range(2, 16), 4
"""The trip counts in a small nest, and the least that is worth a vector."""
_MAX_OPS = 8
_CHEAP = {"enzyme.broadcast", "math.fma", "math.absf"} | {
    f"arith.{name}"
    for name in "constant addf subf mulf negf minimumf maximumf cmpf select extf addi muli".split()
}


def is_contraction(statement: Statement) -> bool:
    """Whether this updates an element by cheap arithmetic, and uses each element many times."""
    if statement.total is None or not _is_cheap_on_each_lane(statement):
        return False
    output = slopes_of(statement.total.reads[0], statement)
    operands = [slopes_of(x.reads[0], statement) for x in statement.sites if isinstance(x, Load)]
    moves_output = output.any(axis=0)
    is_window = (np.count_nonzero(output, axis=1) > 1).any()
    reduces = statement.is_reorderable if is_window else not moves_output.all()
    reuses = all(x.any(axis=1).sum() < len(statement.loops) for x in operands)
    is_expressible = (output >= 0).all() and np.any([*map(_sized_loops, operands)], axis=0).all()
    return bool(moves_output.any() and reduces and reuses and is_expressible)


def row_loop(statement: Statement) -> Loop | None:
    """For a sum in a small static nest, return the loop that should be innermost: along it, each
    element that is used stays in place or moves along its row.
    """
    step, loops, output = statement.step, statement.loops, statement.last.writes[0]
    if step is None or any(None in (x.lower.constant, x.upper.constant) for x in loops):
        return None
    counts = {x: len(range(x.lower.constant or 0, x.upper.constant or 0)) for x in loops}
    if len(loops) < 3 or not all(x in _SMALL_COUNTS for x in counts.values()):
        return None
    is_scalar = simd.is_scalar(step.total.type) and _is_cheap_on_each_lane(statement)
    if not is_scalar or all(map(output.varies_with, loops)):
        return None
    is_window = (np.count_nonzero(slopes_of(output, statement), axis=1) > 1).any()
    is_free = step.op.name == SUM.name and step.is_reorderable
    places = [x for node in statement.sites for x in node.reads]
    rows = [
        loop
        for loop in loops[1:]  # The outermost may be cut into blocks.
        if counts[loop] >= _MIN_ROW and any(x.varies_with(loop) for x in places)
        if is_free or (output.varies_with(loop) and not is_window)
        if all(_is_along_row(x, loop) for x in places if x.varies_with(loop))
    ]
    return max(rows, key=lambda x: (counts[x], output.varies_with(x)), default=None)


def _is_along_row(place: Place, loop: Loop) -> bool:
    *rows, column = place.slopes(loop)
    is_packed = isinstance(place.buffer, Temporary) or simd.has_packed_rows(place.buffer.type)
    return is_packed and column == 1 and not any(rows)


def is_cheap(node: Node) -> bool:
    """Whether this is arithmetic that vectors do at full speed, alike in all its lanes."""
    if type(node) is not Node or node.op.name not in _CHEAP:
        return False
    constant = node.op.attributes.get("value")
    return not isinstance(constant, ir.DenseElementsAttr) or constant.is_splat


def counts_down(loop: Loop, statement: Statement) -> bool:
    """Whether the generic is to run `loop` backwards: so that the output's indices rise, or so
    that a sum keeps its order.
    """
    output = statement.last.writes[0]
    if output.varies_with(loop):
        return min(output.slopes(loop)) < 0
    return loop.is_reversed and not statement.is_reorderable


def slopes_of(place: Place, statement: Statement) -> Slopes:
    """Return them for the directions in which the generic runs the loops."""
    signs = [-1 if counts_down(x, statement) else 1 for x in statement.loops]
    return np.array([place.slopes(x) for x in statement.loops], np.int64).T * signs


def _sized_loops(slopes: Slopes) -> NDArray[np.bool_]:
    """Return for each loop whether its trip count is an extent of the view that an operand gets."""
    axes = slopes if (slopes < 0).any() else slopes[slopes.sum(axis=1) == 1]
    return np.asarray(axes.any(axis=0))


def _is_cheap_on_each_lane(statement: Statement) -> bool:
    """Whether it is a few cheap ops, on numbers and on values with the lanes of the result."""
    *nodes, store = statement.sites
    arithmetic = [x for x in nodes if not isinstance(x, Load)]
    lanes = types.shape(store.operands[0].type)
    values = (x for node in nodes for x in (*node.operands, *node.results))
    return (
        all(map(is_cheap, arithmetic))
        and sum(x.op.name != "enzyme.broadcast" for x in arithmetic) <= _MAX_OPS
        and all(simd.is_scalar(x.type) or types.shape(x.type) == lanes != [] for x in values)
    )
