"""Recognizes the statements that are contractions, and builds a box of one as a `linalg.generic`.

    for i, k, j in a box                         linalg.generic (i, k, j)
      c[i, j] += 1.5 * a[i, k] * b[k, j]   =>      on the subviews of c, a and b that it touches

The generic has the loops in their order, so that each element sees the same operations as before.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial, reduce
from operator import mul
from typing import NamedTuple

import numpy as np
from mlir import ir

from enzyme_mlir.analysis.dependences.loop_tree import Load, Loop, Node, Place, Statement
from enzyme_mlir.analysis.polynomials import ONE, Polynomial
from enzyme_mlir.analysis.reductions import SUM, is_relaxed
from enzyme_mlir.codegen import simd
from enzyme_mlir.ir import build, linalg, types, walk
from enzyme_mlir.ir.buffers import Slice
from enzyme_mlir.ir.linalg import Operand

_MAX_OPS = 8
_CHEAP = {"enzyme.broadcast", "math.fma", "math.absf"} | {
    f"arith.{name}"
    for name in "constant addf subf mulf negf minimumf maximumf cmpf select extf addi muli".split()
}

Locate = Callable[[Place], tuple[ir.Value, list[Polynomial]]]
"""Gives the buffer in the IR that holds a place, and the subscripts there."""
Number = Callable[[Polynomial], ir.Value]
Ranges = Mapping[Loop, tuple[Polynomial, Polynomial]]
"""The lower and the upper bound of each loop."""


def is_cheap(node: Node) -> bool:
    """Whether this is arithmetic that vectors do at full speed."""
    return type(node) is Node and node.op.name in _CHEAP


def is_contraction(statement: Statement) -> bool:
    """Whether this updates an element by cheap arithmetic, and uses each element many times."""
    *nodes, store = statement.sites
    arithmetic, loops = [x for x in nodes if not isinstance(x, Load)], statement.loops
    if statement.total is None or not all(map(is_cheap, arithmetic)):
        return False
    if sum(x.op.name != "enzyme.broadcast" for x in arithmetic) > _MAX_OPS:
        return False
    output, inputs = store.writes[0], [x.reads[0] for x in nodes if isinstance(x, Load)]
    own, *others = ([_slopes(x, loops) for x in y.subscripts] for y in (output, *inputs))
    if any(sum(map(any, axes)) >= len(loops) for axes in others):
        return False
    is_window = any(np.count_nonzero(axis) > 1 for axis in own)
    reduced = [x for x in loops if not output.varies_with(x)]
    if not (reduced or is_window) or len(reduced) == len(loops):
        return False
    if is_window and not statement.is_reorderable:
        return False
    signs = _signs(statement, loops)
    alone = {x for place in inputs for x in _bounded_loops(place, loops, signs)}
    is_forwards = all(min(np.multiply(axis, signs)) >= 0 for axis in own)
    return is_forwards and len(alone) == len(loops) and _is_scalarizable(statement)


def build_box(
    statement: Statement, box: Ranges, short: Collection[Loop], locate: Locate, number: Number
) -> None:
    """Build the iterations in a box that is not empty, of which some loops are `short`."""
    loops, total = list(statement.loops), statement.total
    if statement.is_reorderable:
        loops.sort(
            key=short.__contains__
        )  # In an index `i + p`, the kernel takes `p` for the taps.
    signs = _signs(statement, loops)
    assert total is not None
    lanes = types.shape(total.results[0].type)
    rank, counts = len(loops) + len(lanes), [box[x][1] - box[x][0] for x in loops]

    def operand(load: Node) -> Operand:
        buffer, subscripts = locate(load.reads[0])
        own = types.shape(load.results[0].type)
        slopes = [[0] * len(loops) + [1]] * len(own)
        slopes += [[*np.multiply(_slopes(x, loops), signs).tolist(), 0] for x in subscripts]
        for loop, sign in zip(loops, signs, strict=True):
            first = box[loop][0] if sign > 0 else box[loop][1] - 1
            subscripts = [x.substitute(loop.index, first) for x in subscripts]
        corner: list[build.Extent] = [*[0] * len(own), *map(number, subscripts)]
        view = _subview if min(map(min, slopes), default=0) >= 0 else _mirrored_view
        extents = [*counts, *map(Polynomial.of, lanes)]
        return view(buffer, corner, [x[:rank] for x in slopes], extents, number)

    for term in _terms(statement) if lanes else [None]:
        loads = [x for x in _slice(statement, term) if isinstance(x, Load) and x is not total]
        body = partial(_on_scalars, statement, term, [*loads, total])
        linalg.create(list(map(operand, loads)), [operand(total)], body)


def _subview(
    buffer: ir.Value,
    corner: list[build.Extent],
    slopes: list[list[int]],
    counts: list[Polynomial],
    number: Number,
) -> Operand:
    """Sizes stay values: a constant that is out of range, in code that cannot run, is invalid."""
    sizes = [sum(map(mul, (x - 1 for x in counts), axis), ONE) for axis in slopes]
    part = Slice(corner, [1 if x == ONE else number(x) for x in sizes], [1] * len(sizes))
    ivs, zero = list(map(ir.AffineExpr.get_dim, range(len(counts)))), ir.AffineExpr.get_constant(0)
    indices: list[ir.AffineExpr] = [sum(map(mul, ivs, axis), zero) for axis in slopes]
    return Operand(part.view(buffer), ir.AffineMap.get(len(counts), 0, indices))


def _mirrored_view(
    buffer: ir.Value,
    corner: list[build.Extent],
    slopes: list[list[int]],
    counts: list[Polynomial],
    number: Number,
) -> Operand:
    """A map cannot count down from a dynamic index, so `x[i - k]` gets an axis for each loop."""
    whole = simd.Elements.of(buffer)

    def distance(indices: Iterable[build.Extent]) -> build.Extent:
        return reduce(build.add, map(build.multiply, indices, whole.strides))

    moving = [k for k in range(len(counts)) if any(axis[k] for axis in slopes)]
    strides = [distance(axis[k] for axis in slopes) for k in moving]
    offset = build.index(build.add(whole.offset, distance(corner)))
    layout = types.Layout(build.split_extents(strides)[0], types.DYNAMIC)
    type_ = types.memref(
        [types.DYNAMIC] * len(moving), types.element(buffer.type), layout, buffer.type
    )
    part = Slice([offset], [number(counts[k]) for k in moving], strides)
    view = part.apply("memref.reinterpret_cast", [whole.memory], type_)
    return Operand(view, linalg.projection(len(counts), moving))


def _signs(statement: Statement, loops: Sequence[Loop]) -> list[int]:
    """Return -1 for each loop that is to count down: so that the output's indices rise, or so
    that a sum keeps its order.
    """
    output = statement.last.writes[0]

    def counts_down(loop: Loop) -> bool:
        if output.varies_with(loop):
            return any(_slopes(x, [loop])[0] < 0 for x in output.subscripts)
        return loop.is_reversed and not statement.is_reorderable

    return [-1 if counts_down(x) else 1 for x in loops]


def _bounded_loops(place: Place, loops: Sequence[Loop], signs: Sequence[int]) -> list[Loop]:
    """Return the loops whose trip count is an extent of the view of `place`."""
    axes = [np.multiply(_slopes(x, loops), signs) for x in place.subscripts]
    if any(min(axis) < 0 for axis in axes):
        return [x for x in loops if place.varies_with(x)]
    return [loops[int(axis.argmax())] for axis in axes if sum(axis) == 1]


def _slopes(subscript: Polynomial | None, loops: Sequence[Loop]) -> list[int]:
    assert subscript is not None
    return [subscript.terms.get((x.index,), 0) for x in loops]


def _is_scalarizable(statement: Statement) -> bool:
    """Whether each value is a number, or has the lanes of the result and can give one of them."""
    own = {x for node in statement.sites if node.operands or node.reads for x in node.results}
    lanes = types.shape(statement.last.operands[0].type)
    return all(
        simd.is_scalar(x.type)
        or (types.shape(x.type) == lanes != [] and (x in own or _is_splat(x)))
        for node in statement.sites
        for x in (*node.operands, *node.results)
    )


def _is_splat(lanes: ir.Value) -> bool:
    op = walk.definer(lanes)
    if op is not None and op.name == "arith.constant":
        return isinstance(x := op.attributes["value"], ir.DenseElementsAttr) and x.is_splat
    return op is not None and op.name == "enzyme.broadcast"


class _Term(NamedTuple):
    value: ir.Value
    is_negated: bool


def _terms(statement: Statement) -> list[_Term | None]:
    """Return the terms that a sum which may be reordered takes in at once, or else None.

    In `dc += da * b + a * db`, the lanes of one term are shared by columns, of the other by rows.
    """
    step, own = statement.step, {x.op for x in statement.sites if is_cheap(x)}
    if step is None or step.kind is not SUM or not step.is_reorderable:
        return [None]
    found, pending = list[_Term | None](), [_Term(step.term, False)]
    while pending:
        op = walk.definer((term := pending.pop()).value)
        if op is not None and op in own and op.name == "arith.negf":
            pending.append(_Term(op.operands[0], not term.is_negated))
        elif op is not None and op in own and op.name == SUM.name and is_relaxed(op):
            pending += (_Term(x, term.is_negated) for x in op.operands)
        else:
            found.append(term)
    return found


def _slice(statement: Statement, term: _Term | None) -> list[Node]:
    """Return the nodes that compute `term`, or what the statement stores."""
    needed, found = {statement.last.operands[0] if term is None else term.value}, []
    for node in reversed(statement.sites):
        if not needed.isdisjoint(node.results):
            needed.difference_update(node.results)
            needed.update(node.operands)
            found.append(node)
    return found[::-1]


def _on_scalars(
    statement: Statement, term: _Term | None, loads: Sequence[Node], elements: list[ir.Value]
) -> list[ir.Value]:
    """Build the new total of one lane."""
    values = {load.results[0]: x for load, x in zip(loads, elements, strict=True)}

    def scalar(value: ir.Value) -> ir.Value:
        if value in values or simd.is_scalar(value.type):
            return values.get(value, value)
        splat = value.owner.operation
        return compute(splat, splat.operands)

    def compute(op: ir.Operation, operands: Iterable[ir.Value]) -> ir.Value:
        scalars, attributes = list(map(scalar, operands)), walk.attributes(op)
        if op.name == "enzyme.broadcast":
            return scalars[0]
        if isinstance(constant := attributes.get("value"), ir.DenseElementsAttr):
            attributes["value"] = constant.get_splat_value()
        with op.location:
            return build.value(op.name, scalars, types.element(op.result.type), attributes)

    for node in filter(is_cheap, _slice(statement, term)):
        values[node.op.result] = compute(node.op, node.operands)
    if term is None or (step := statement.step) is None:
        return [scalar(statement.last.operands[0])]
    if term.is_negated:
        values[term.value] = build.value("arith.negf", [scalar(term.value)])
    return [compute(step.op, [step.total, term.value])]
