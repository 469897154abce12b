"""Builds a box of the iterations of a contraction as a `linalg.generic`.

    for i, k, j in a box                         linalg.generic (i, k, j)
      c[i, j] += 1.5 * a[i, k] * b[k, j]   =>      on the subviews of c, a and b that it touches

The generic has the loops in their order, so that each element sees the same operations as before.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial, reduce
from operator import mul
from typing import NamedTuple

from mlir import ir

from enzyme_mlir.analysis.dependences.loop_tree import Load, Loop, Node, Place, Statement
from enzyme_mlir.analysis.polynomials import ONE, Polynomial
from enzyme_mlir.analysis.reductions import SUM, is_relaxed
from enzyme_mlir.codegen import simd
from enzyme_mlir.codegen.nests.recognition import counts_down, is_cheap, slopes_of
from enzyme_mlir.codegen.parallel.tasks import VERSIONED
from enzyme_mlir.ir import buffers, build, linalg, types, walk
from enzyme_mlir.ir.buffers import Slice
from enzyme_mlir.ir.linalg import Operand

Locate = Callable[[Place], tuple[ir.Value, list[Polynomial]]]
"""Gives the buffer in the IR that holds a place, and the subscripts there."""
Number = Callable[[Polynomial], ir.Value]
Ranges = Mapping[Loop, tuple[Polynomial, Polynomial]]
"""The lower and the upper bound of each loop."""


def build_box(
    statement: Statement, box: Ranges, short: Collection[Loop], locate: Locate, number: Number
) -> None:
    """Build the iterations in a box that is not empty, of which some loops are `short`."""
    loops, total = list(statement.loops), statement.total
    assert total is not None
    if statement.is_reorderable:  # In an index `i + p`, the kernel takes `p` for the taps.
        loops.sort(key=short.__contains__)
    lanes = types.shape(total.results[0].type)
    counts = [*(box[x][1] - box[x][0] for x in loops), *map(Polynomial.of, lanes)]

    def view(load: Node) -> Operand:
        buffer, subscripts = locate(load.reads[0])
        for loop, (lower, upper) in box.items():
            first = upper - 1 if counts_down(loop, statement) else lower
            subscripts = [x.substitute(loop.index, first) for x in subscripts]
        corner: list[build.Extent] = list(map(number, subscripts))
        given = slopes_of(load.reads[0], statement)[:, list(map(statement.loops.index, loops))]
        slopes = [axis + [0] * len(lanes) for axis in given.tolist()]
        if types.shape(load.results[0].type):
            corner, slopes = [0, *corner], [[0] * len(loops) + [1], *slopes]
        make = _mirrored_view if (given < 0).any() else _subview
        return make(buffer, corner, slopes, counts, number)

    def stored(value: ir.Value) -> Operand:
        slot = buffers.allocate(lanes, types.element(value.type), "memref.alloca")
        buffers.write(value, slot)
        return Operand(slot, linalg.projection(len(counts), [len(loops)]))

    # Each term gets all the operands, since it takes them all to size the loops.
    inputs = {x.results[0]: view(x) for x in statement.sites if isinstance(x, Load)}
    output = inputs.pop(total.results[0])
    inputs |= {x: stored(x) for x in _outside_lanes(statement)}
    for term in _terms(statement) if lanes else [None]:
        body = partial(_on_scalars, statement, term, [*inputs, *total.results])
        made = linalg.create(list(inputs.values()), [output], body)
        made.attributes[VERSIONED] = ir.UnitAttr.get()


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
    # A negative constant, in code that cannot run, would fold into an offset that is invalid.
    start = distance(build.arith("maxsi", x, 0) for x in corner)
    offset = build.index(build.add(whole.offset, start))
    layout = types.Layout(build.split_extents(strides)[0], types.DYNAMIC)
    type_ = types.memref(
        [types.DYNAMIC] * len(moving), types.element(buffer.type), layout, buffer.type
    )
    part = Slice([offset], [number(counts[k]) for k in moving], strides)
    view = part.apply("memref.reinterpret_cast", [whole.memory], type_)
    return Operand(view, linalg.projection(len(counts), moving))


def _outside_lanes(statement: Statement) -> list[ir.Value]:
    """Return the values from before the nest whose lanes differ, as a scalar's tangent is."""
    own = {x for node in statement.sites for x in node.results}
    used = dict.fromkeys(x for node in statement.sites for x in node.operands if x not in own)
    return [x for x in used if types.shape(x.type) and not _is_splat(x)]


def _is_splat(lanes: ir.Value) -> bool:
    op = walk.definer(lanes)
    return (
        op is not None and op.name in ("arith.constant", "enzyme.broadcast") and is_cheap(Node(op))
    )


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
    return found if all(_is_summed(statement, x) for x in found) else [None]


def _is_summed(statement: Statement, term: _Term | None) -> bool:
    """Whether `term` varies while the output stands still. Else it would get no kernel."""
    reduced = [x for x in statement.loops if not statement.last.writes[0].varies_with(x)]
    places = (x for node in _slice(statement, term) for x in node.reads)
    return not reduced or any(x.varies_with(loop) for x in places for loop in reduced)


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
    statement: Statement, term: _Term | None, given: Sequence[ir.Value], elements: list[ir.Value]
) -> list[ir.Value]:
    """Build the new total of one lane, from that lane's `elements` of the `given` values."""
    values = dict(zip(given, elements, strict=True))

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
