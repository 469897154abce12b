"""Brings linalg to the one form that has rules: a generic on tensors, with a pure body.

Named ops are generics by now. In that form, scalars are captured and not passed. An output is
either visited once, or read by the body. Whatever else a generic may do is done in `scf.for` loops.
"""

from __future__ import annotations

from collections.abc import Sequence

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.calls import Symbols
from enzyme_mlir.analysis.joins import PARALLEL_MARK
from enzyme_mlir.autodiff import registry
from enzyme_mlir.ir import buffers, build, linalg, rewrite, types, walk
from enzyme_mlir.ir.linalg import Generic, Operand

EXTREMES = frozenset(f"arith.{name}" for name in ("maximumf", "minimumf", "maxnumf", "minnumf"))


def _is_shaped(value: ir.Value) -> bool:
    return types.is_tensor(value.type) or types.is_memref(value.type)


def _contents(shaped: ir.Value) -> ir.Value:
    return buffers.read(shaped) if types.is_memref(shaped.type) else shaped


@registry.expansion(linalg.GENERIC)
def _generic(_: Symbols, op: ir.Operation) -> bool:
    old = Generic(op)
    if not old.outputs or _needs_loops(old):
        rewrite.replace(op, as_loops(old))
        return True
    if all(_is_filled(old, position) for position in range(len(old.outputs))):
        _fill(old)
        return True
    if not all(types.is_tensor(x.value.type) for x in old.operands):
        _to_tensors(old)
        return True
    changed = False
    for position, (output, previous) in enumerate(zip(old.outputs, old.previous, strict=True)):
        source = walk.definer(output.value)
        if walk.is_used(previous):
            _put_first(previous, old.yields[position])
        elif source is None or source.name != "tensor.empty":
            op.operands[len(old.inputs) + position] = output.blank().value
            changed = True
    return changed


def _put_first(previous: ir.Value, yielded: ir.Value) -> None:
    """Have a running maximum or minimum be the first operand, so that it wins ties."""
    op = walk.definer(yielded)
    if op is not None and op.name in EXTREMES and op.operands[1] == previous:
        op.operands[1] = op.operands[0]
        op.operands[0] = previous


def _needs_loops(old: Generic) -> bool:
    inside = walk.ops(old.body)
    if not all(map(behaviour.is_pure, inside)):
        return True
    if behaviour.handles([*walk.captured(old.op), *old.arguments]):
        return True
    for output, previous in zip(old.outputs, old.previous, strict=True):
        if not output.is_visited_once and not walk.is_used(previous):
            return True
    # A sequential loop may read what its earlier iterations wrote, through another view.
    roots = [behaviour.viewed(x.value) for x in old.operands]
    shares = any(roots.count(x) > 1 for x in behaviour.handles(roots[len(old.inputs) :]))
    return shares and any(old.reductions)


def _is_filled(old: Generic, position: int) -> bool:
    """Whether every element of an output gets one value from outside."""
    yielded = _passed_scalars(old).get(old.yields[position], old.yields[position])
    return old.outputs[position].is_visited_once and walk.block_of(yielded) != old.body


def _passed_scalars(old: Generic) -> rewrite.ValueMap:
    pairs = zip(old.arguments, old.inputs, strict=False)
    return {argument: x.value for argument, x in pairs if not _is_shaped(x.value)}


def _fill(old: Generic) -> None:
    if not len(old.op.results):
        rewrite.replace(old.op, as_loops(old))
        return
    scalars = _passed_scalars(old)
    pairs = zip(old.yields, old.outputs, strict=True)
    rewrite.replace(old.op, [build.splat(scalars.get(x, x), build.dims(y.value)) for x, y in pairs])


def _to_tensors(old: Generic) -> None:
    """Read the buffers, capture the scalars, compute on tensors and write the buffers."""

    def as_tensor(operand: Operand, element: ir.Value) -> Operand:
        return (
            operand.holding(_contents(operand.value)) if walk.is_used(element) else operand.blank()
        )

    pairs = zip(old.operands, old.arguments, strict=True)
    tensors = [
        as_tensor(operand, element) for operand, element in pairs if _is_shaped(operand.value)
    ]

    def body(elements: list[ir.Value]) -> list[ir.Value]:
        given = iter(elements)
        arguments = [next(given) if _is_shaped(x.value) else x.value for x in old.operands]
        return rewrite.move_block(old.body, arguments)

    count = len(tensors) - len(old.outputs)
    made = linalg.create(tensors[:count], tensors[count:], body)
    rewrite.replace(old.op, _deliver(list(made.results), [x.value for x in old.outputs]))


def _deliver(results: Sequence[ir.Value], outputs: Sequence[ir.Value]) -> list[ir.Value]:
    """Write each result whose output is a buffer, and return the others."""
    kept = []
    for result, output in zip(results, outputs, strict=True):
        if types.is_memref(output.type):
            buffers.write(result, output)
        else:
            kept.append(buffers.cast(result, output.type))
    return kept


def as_loops(old: Generic) -> list[ir.Value]:
    """Build the loops that define a generic, which is used up. Return its results."""
    extents, reductions = [old.extent(loop) for loop in range(old.rank)], old.reductions
    first = len(old.inputs)
    carried = [
        i for i, x in enumerate(old.operands) if i >= first and types.is_tensor(x.value.type)
    ]

    def point(ivs: list[ir.Value], carries: list[ir.Value]) -> list[ir.Value]:
        values = [x.value for x in old.operands]
        for position, carry in zip(carried, carries, strict=True):
            values[position] = carry
        places = [[_evaluate(index, ivs) for index in x.map.results] for x in old.operands]
        for op, loop in linalg.ivs_read(old.body):
            rewrite.replace(op, [ivs[loop]])
        elements = [
            buffers.load(value, place) if _is_shaped(value) and walk.is_used(argument) else value
            for value, place, argument in zip(values, places, old.arguments, strict=True)
        ]
        outputs = zip(
            rewrite.clone_block(old.body, elements), values[first:], places[first:], strict=True
        )
        return [tensor for output in outputs for tensor in buffers.store(*output)]

    def nest(ivs: list[ir.Value], carries: list[ir.Value]) -> list[ir.Value]:
        depth = len(ivs)
        if depth == old.rank:
            return point(ivs, carries)
        loop = build.for_loop(0, extents[depth], carries, lambda i, x: nest([*ivs, i], x))
        if not reductions[depth] and all(depth in output.axes for output in old.outputs):
            loop.attributes[PARALLEL_MARK] = ir.UnitAttr.get()
        return list(loop.results)

    return nest([], [old.operands[position].value for position in carried])


_OPERATORS: dict[type, str] = {
    ir.AffineAddExpr: "addi",
    ir.AffineMulExpr: "muli",
    ir.AffineFloorDivExpr: "floordivsi",
    ir.AffineCeilDivExpr: "ceildivsi",
}


def _evaluate(index: ir.AffineExpr, ivs: Sequence[ir.Value]) -> ir.Value:
    if isinstance(index, ir.AffineDimExpr):
        return ivs[index.position]
    if isinstance(index, ir.AffineConstantExpr):
        return build.index(index.value)
    binary = ir.AffineBinaryExpr(index)
    a, b = _evaluate(binary.lhs, ivs), _evaluate(binary.rhs, ivs)
    if isinstance(index, ir.AffineModExpr):
        return build.arith("subi", a, build.arith("muli", build.arith("floordivsi", a, b), b))
    return build.arith(_OPERATORS[type(index)], a, b)


@registry.replacement("linalg.softmax")
def _softmax(op: ir.Operation) -> list[ir.Value] | None:
    """The shift by the maximum cancels out, so no derivative needs to follow it."""
    source, target = op.operands
    element, rank = types.element(source.type), len(types.shape(source.type))
    if not isinstance(element, ir.FloatType) or element != types.element(target.type):
        return None
    axis = ir.IntegerAttr(op.attributes["dimension"]).value
    others = [other for other in range(rank) if other != axis]
    scores = Operand(_contents(source), linalg.projection(rank, range(rank)))

    def reduce(terms: Operand, name: str, start: float) -> Operand:
        init = build.splat(build.constant(start, element), [build.dim(source, x) for x in others])
        total = Operand(init, linalg.projection(rank, others))
        made = linalg.create([terms], [total], lambda x: [build.value(name, [x[1], x[0]])])
        return total.holding(made.result)

    def apply(inputs: list[Operand], body: linalg.Body) -> Operand:
        return scores.holding(linalg.create(inputs, [scores.blank()], body).result)

    peak = reduce(scores, "arith.maxnumf", float("-inf"))
    peak = peak.holding(build.value("enzyme.ignore_derivatives", [peak.value]))
    weights = apply(
        [scores, peak], lambda x: [build.value("math.exp", [build.value("arith.subf", x[:2])])]
    )
    total = reduce(weights, "arith.addf", 0)
    shares = apply([weights, total], lambda x: [build.value("arith.divf", x[:2])])
    return _deliver([shares.value], [target])
