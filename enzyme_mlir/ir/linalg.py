"""`linalg.generic` as operands with their maps: reading one, building one and trimming one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from importlib import import_module
from typing import NamedTuple, TypeVar

import numpy as np
from mlir import ir
from numpy.typing import NDArray

from enzyme_mlir.ir import build, rewrite, types, walk

GENERIC = "linalg.generic"

Body = Callable[[list[ir.Value]], Sequence[ir.Value]]
_Points = NDArray[np.int64]
_T = TypeVar("_T")

_OPERATIONS: dict[type, str] = {
    ir.AffineAddExpr: "addi",
    ir.AffineMulExpr: "muli",
    ir.AffineFloorDivExpr: "floordivsi",
    ir.AffineCeilDivExpr: "ceildivsi",
}
_ON_POINTS: dict[str, Callable[[_Points, _Points], _Points]] = {
    "addi": np.add,
    "subi": np.subtract,
    "muli": np.multiply,
    "floordivsi": np.floor_divide,
    "ceildivsi": lambda a, b: -(-a // b),
}


def projection(rank: int, axes: Sequence[int]) -> ir.AffineMap:
    return ir.AffineMap.get(rank, 0, [ir.AffineExpr.get_dim(axis) for axis in axes])


def indexing_maps(op: ir.Operation) -> list[ir.AffineMap] | None:
    """Return the map of each operand of a structured op, named or generic."""
    # `mlir.dialects.linalg` has the same function, but takes 0.1 s to import.
    maps = import_module("mlir._mlir_libs._mlirDialectsLinalg").get_indexing_maps(op)
    return None if maps is None else [ir.AffineMapAttr(x).value for x in maps]


def loop_of(expression: ir.AffineExpr) -> int | None:
    """Return the loop whose induction variable `expression` is, if it is nothing more."""
    return expression.position if isinstance(expression, ir.AffineDimExpr) else None


def depends_on(expression: ir.AffineExpr, loop: int) -> bool:
    if isinstance(expression, (ir.AffineDimExpr, ir.AffineConstantExpr)):
        return loop_of(expression) == loop
    binary = ir.AffineBinaryExpr(expression)
    return depends_on(binary.lhs, loop) or depends_on(binary.rhs, loop)


def interpret(
    expression: ir.AffineExpr,
    ivs: Sequence[_T],
    constant: Callable[[int], _T],
    apply: Callable[[str, _T, _T], _T],
) -> _T:
    """Compute an index from any kind of number. `apply` gets the name of an op of `arith`."""
    if isinstance(expression, ir.AffineDimExpr):
        return ivs[expression.position]
    if isinstance(expression, ir.AffineConstantExpr):
        return constant(expression.value)
    binary = ir.AffineBinaryExpr(expression)
    a, b = (interpret(x, ivs, constant, apply) for x in (binary.lhs, binary.rhs))
    if isinstance(expression, ir.AffineModExpr):
        return apply("subi", a, apply("muli", apply("floordivsi", a, b), b))
    return apply(_OPERATIONS[type(expression)], a, b)


def evaluate(expression: ir.AffineExpr, ivs: Sequence[_Points]) -> _Points:
    """Return an index at each of many points of the loops."""
    return interpret(expression, ivs, np.asarray, lambda name, a, b: _ON_POINTS[name](a, b))


class Operand(NamedTuple):
    value: ir.Value
    map: ir.AffineMap

    @property
    def axes(self) -> dict[int, int]:
        """The loops whose induction variable is an index by itself, each with its axis."""
        indices = enumerate(self.map.results)
        return {x.position: axis for axis, x in indices if isinstance(x, ir.AffineDimExpr)}

    @property
    def is_covered(self) -> bool:
        """Whether the loops in `axes` reach every element, and the others don't move."""
        walked, extents = self.axes.values(), types.shape(self.value.type)
        return all(
            axis in walked or (extents[axis] == 1 and isinstance(index, ir.AffineConstantExpr))
            for axis, index in enumerate(self.map.results)
        )

    @property
    def is_visited_once(self) -> bool:
        """Whether the points of the loops and the elements match one to one."""
        return len(self.axes) == self.map.n_dims and self.is_covered

    @property
    def loops(self) -> list[int | None]:
        """For each axis, the loop whose induction variable is its index, if there is one."""
        return [*map(loop_of, self.map.results)]

    def depends_on(self, loop: int) -> bool:
        return any(depends_on(index, loop) for index in self.map.results)

    def holding(self, value: ir.Value) -> Operand:
        return Operand(value, self.map)

    def blank(self, element: ir.Type | None = None) -> Operand:
        """Return an empty tensor of this shape, with this map."""
        element = types.element(self.value.type) if element is None else element
        return self.holding(build.empty(build.dims(self.value), element))


class Generic:
    """The parts of a `linalg.generic`. `arguments` has an element of each of the `operands`."""

    def __init__(self, op: ir.Operation) -> None:
        maps = [ir.AffineMapAttr(x).value for x in ir.ArrayAttr(op.attributes["indexing_maps"])]
        count = len(walk.segments(op)[0])
        self.op = op
        self.operands = [Operand(*pair) for pair in zip(op.operands, maps, strict=True)]
        self.inputs, self.outputs = self.operands[:count], self.operands[count:]
        self.body = walk.body(op)
        self.arguments: list[ir.Value] = list(self.body.arguments)
        self.previous = self.arguments[count:]
        """What each output holds before the body runs."""
        self.yields: list[ir.Value] = list(walk.terminator(self.body).operands)
        self.rank = len(ir.ArrayAttr(op.attributes["iterator_types"]))

    @property
    def reductions(self) -> list[bool]:
        return ["reduction" in str(x) for x in ir.ArrayAttr(self.op.attributes["iterator_types"])]

    @property
    def parallel_loops(self) -> list[int]:
        return [loop for loop, reduces in enumerate(self.reductions) if not reduces]

    @property
    def reduction_loops(self) -> list[int]:
        return [loop for loop, reduces in enumerate(self.reductions) if reduces]

    @property
    def has_plain_outputs(self) -> bool:
        """Whether the axes of each output are the parallel loops, in some order."""
        loops = self.parallel_loops
        return all(len(x.loops) == len(loops) and sorted(x.axes) == loops for x in self.outputs)

    def extent(self, loop: int) -> build.Extent:
        """Build the trip count of a loop."""
        places = [(x.value, x.axes[loop]) for x in self.operands if loop in x.axes]
        static = [(x, axis) for x, axis in places if types.shape(x.type)[axis] != types.DYNAMIC]
        return build.dim(*(static or places)[0])

    def trip_counts(self, extent_of: Callable[[ir.Value, int], _T]) -> list[_T]:
        """Return how often each loop runs, as `extent_of` an operand's axis that it indexes."""
        axes = {loop: (x.value, axis) for x in self.operands for loop, axis in x.axes.items()}
        return [extent_of(*axes[loop]) for loop in range(self.rank)]

    @property
    def static_trip_counts(self) -> list[int]:
        """Each is a number or `DYNAMIC`."""
        return self.trip_counts(lambda operand, axis: types.shape(operand.type)[axis])


def iv(loop: int) -> ir.Value:
    return build.value("linalg.index", [], types.index(), {"dim": build.i64(loop)})


def ivs_read(body: ir.Block) -> list[tuple[ir.Operation, int]]:
    """Return each `linalg.index` of a body, with its loop."""
    found = (op for op in walk.ops(body) if op.name == "linalg.index")
    return [(op, ir.IntegerAttr(op.attributes["dim"]).value) for op in found]


def generic(
    inputs: Sequence[ir.Value],
    outputs: Sequence[ir.Value],
    maps: Sequence[ir.AffineMap],
    reductions: Sequence[bool],
    body: Body,
) -> ir.Operation:
    """Build a `linalg.generic`. `reductions` has one entry for each of its loops."""
    kinds = ["reduction" if reduces else "parallel" for reduces in reductions]
    attributes = {
        "indexing_maps": ir.ArrayAttr.get([ir.AffineMapAttr.get(map_) for map_ in maps]),
        "iterator_types": ir.ArrayAttr.get(
            [ir.Attribute.parse(f"#linalg.iterator_type<{kind}>") for kind in kinds]
        ),
        **build.segment_sizes(len(inputs), len(outputs)),
    }
    operands = [*inputs, *outputs]
    results = [output.type for output in outputs if types.is_tensor(output.type)]
    made = build.op("linalg.generic", operands, results, attributes, regions=1)
    block = build.block(made, [types.element(operand.type) for operand in operands])
    with ir.InsertionPoint(block):
        build.op("linalg.yield", body(list(block.arguments)))
    return made


def create(
    inputs: Sequence[Operand],
    outputs: Sequence[Operand],
    body: Body,
    reductions: Sequence[bool] | None = None,
) -> ir.Operation:
    """Build a generic. By default a loop is parallel if no two iterations write one element."""
    if reductions is None:
        parallel = set.intersection(*(set(output.axes) for output in outputs))
        reductions = [loop not in parallel for loop in range(outputs[0].map.n_dims)]
    maps = [x.map for x in (*inputs, *outputs)]
    return generic([x.value for x in inputs], [x.value for x in outputs], maps, reductions, body)


def elementwise(
    inputs: Sequence[ir.Value], output: ir.Value, body: Callable[[list[ir.Value]], ir.Value]
) -> ir.Operation:
    """Build a generic that fills `output`, a tensor or buffer, from inputs of the same shape.

    `body` gets an element of each input, and then of the output.
    """
    rank = len(types.shape(output.type))
    indexing = [ir.AffineMap.get_identity(rank)] * (len(inputs) + 1)
    return generic(inputs, [output], indexing, [False] * rank, lambda x: [body(x)])


def map_elements(
    tensors: Sequence[ir.Value], elements: Sequence[ir.Type], body: Body
) -> list[ir.Value]:
    """Apply `body` at each position of tensors of one shape. It returns the types `elements`."""
    extents = build.dims(tensors[0])
    rank, count = len(extents), len(tensors)
    outputs = [build.empty(extents, element) for element in elements]
    maps = [projection(rank, range(rank))] * (count + len(elements))
    return list(generic(tensors, outputs, maps, [False] * rank, lambda x: body(x[:count])).results)


def spread(source: ir.Value, extents: Sequence[build.Extent], axes: Sequence[int]) -> ir.Value:
    """Broadcast a tensor to `extents`. Its dimension `i` becomes dimension `axes[i]`."""
    rank = len(extents)
    maps = [projection(rank, axes), projection(rank, range(rank))]
    output = build.empty(extents, types.element(source.type))
    return generic([source], [output], maps, [False] * rank, lambda x: x[:1]).result


def trim(draft: ir.Operation, count: int, extent: Callable[[int], build.Extent]) -> list[ir.Value]:
    """Replace an unused generic by one with only what its first `count` results need.

    Return those results. `extent` gives the trip count of a loop that no remaining operand bounds.
    """
    old = Generic(draft)
    live = _ingredients(old, count)
    first = len(old.inputs)
    written = [i for i, x in enumerate(old.previous) if i < count or x in live]
    read = [i for i in range(first) if old.arguments[i] in live]
    inputs, outputs = [old.inputs[i] for i in read], [old.outputs[i] for i in written]
    bounded = {loop for operand in inputs + outputs for loop in operand.axes}
    if free := [loop for loop in range(old.rank) if loop not in bounded]:
        window = build.empty([extent(loop) for loop in free], types.integer(32))
        inputs.append(Operand(window, projection(old.rank, free)))

    def body(elements: list[ir.Value]) -> list[ir.Value]:
        values = {old.arguments[i]: x for i, x in zip(read, elements, strict=False)}
        values.update(zip((old.previous[i] for i in written), elements[len(inputs) :], strict=True))
        for op in walk.ops(old.body):
            if not live.isdisjoint(op.results):
                rewrite.clone(op, values)
        return [values.get(old.yields[i], old.yields[i]) for i in written]

    made = create(inputs, outputs, body)
    draft.erase()
    return list(made.results)[:count]


def _ingredients(generic: Generic, count: int) -> set[ir.Value]:
    """Return the values of a pure body on which its first `count` outputs depend."""
    sources = {x: [y] for x, y in zip(generic.previous, generic.yields, strict=True)}
    for op in walk.ops(generic.body):
        used = walk.inputs(op)
        sources.update(dict.fromkeys(op.results, used))
    live: set[ir.Value] = set()
    pending = generic.yields[:count]
    while pending:
        if (value := pending.pop()) not in live:
            live.add(value)
            pending += sources.get(value, ())
    return live
