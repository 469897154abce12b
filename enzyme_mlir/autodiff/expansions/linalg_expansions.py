"""Brings linalg to the one form that has rules: a generic on tensors, with a pure body.

Named ops are generics by now. In that form, scalars are captured and not passed. An output is
either visited once, or read by the body. Whatever else a generic may do is done in `scf.for` loops.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.calls import Symbols
from enzyme_mlir.autodiff import registry
from enzyme_mlir.autodiff.expansions.arith_expansions import EXTREMES
from enzyme_mlir.autodiff.expansions.scf_expansions import parallel_nest
from enzyme_mlir.autodiff.expansions.tensor_expansions import load_or, tabulate
from enzyme_mlir.ir import buffers, build, linalg, rewrite, types, walk
from enzyme_mlir.ir.linalg import Generic, Operand


def _is_shaped(value: ir.Value) -> bool:
    return types.is_tensor(value.type) or types.is_memref(value.type)


def _contents(shaped: ir.Value) -> ir.Value:
    return buffers.read(shaped) if types.is_memref(shaped.type) else shaped


@registry.expansion(linalg.GENERIC)
def _generic(_: Symbols, op: ir.Operation) -> bool:
    old = Generic(op)
    fillers = _fillers(old)
    if not old.outputs or _needs_loops(old) or (fillers and not len(op.results)):
        rewrite.replace(op, as_loops(old))
        return True
    if fillers:
        pairs = zip(fillers, old.outputs, strict=True)
        rewrite.replace(op, [build.splat(x, build.dims(output.value)) for x, output in pairs])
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


def _fillers(old: Generic) -> list[ir.Value]:
    """If all the elements of each output get one value from outside, return those values."""
    pairs = zip(old.arguments, old.inputs, strict=False)
    scalars = {argument: x.value for argument, x in pairs if not _is_shaped(x.value)}
    fillers = [scalars.get(x, x) for x in old.yields]
    is_outside = all(walk.block_of(x) != old.body for x in fillers)
    return fillers if is_outside and all(x.is_visited_once for x in old.outputs) else []


def _to_tensors(old: Generic) -> None:
    """Read the buffers, capture the scalars, compute on tensors and write the buffers."""
    tensors = [
        operand.holding(_contents(operand.value)) if walk.is_used(element) else operand.blank()
        for operand, element in zip(old.operands, old.arguments, strict=True)
        if _is_shaped(operand.value)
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
        index = partial(linalg.interpret, ivs=ivs, constant=build.index, apply=build.arith)
        places = [list(map(index, x.map.results)) for x in old.operands]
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

    ordered = [
        k for k in range(old.rank) if reductions[k] or any(k not in x.axes for x in old.outputs)
    ]
    inits = [old.operands[position].value for position in carried]
    return parallel_nest([(0, extent, 1) for extent in extents], inits, point, ordered)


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


def _outer_order(op: ir.Operation, rank: int) -> list[int]:
    order = walk.integers(op, "outer_dims_perm") if "outer_dims_perm" in op.attributes else []
    return order or list(range(rank))


@registry.replacement("linalg.pack")
def _pack(op: ir.Operation) -> list[ir.Value]:
    (source,), (target,), padding, _ = walk.segments(op)
    tiled, extents = walk.integers(op, "inner_dims_pos"), build.dims(target)
    rank, sizes = len(types.shape(source.type)), {x: build.dim(source, x) for x in tiled}

    def element(at: list[ir.Value]) -> ir.Value:
        place = [at[_outer_order(op, rank).index(axis)] for axis in range(rank)]
        for axis, tile, index in zip(tiled, extents[rank:], at[rank:], strict=True):
            place[axis] = build.arith("addi", build.arith("muli", place[axis], tile), index)
        if not padding:
            return buffers.load(source, place)
        return load_or(source, place, sizes, lambda: padding)

    return _deliver([tabulate(extents, types.element(target.type), element)], [target])


@registry.replacement("linalg.unpack")
def _unpack(op: ir.Operation) -> list[ir.Value]:
    source, target, *_ = op.operands
    tiled, extents = walk.integers(op, "inner_dims_pos"), build.dims(target)
    tiles = build.dims(source)[len(extents) :]

    def element(at: list[ir.Value]) -> ir.Value:
        outer, inner = list(at), []
        for axis, tile in zip(tiled, tiles, strict=True):
            outer[axis] = build.arith("divui", at[axis], tile)
            inner.append(build.arith("remui", at[axis], tile))
        return buffers.load(source, [*(outer[x] for x in _outer_order(op, len(at))), *inner])

    return _deliver([tabulate(extents, types.element(target.type), element)], [target])
