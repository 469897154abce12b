"""`linalg.generic` as operands with their maps: reading one, building one and trimming one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from mlir import ir

from enzyme_mlir.ir import build, linalg, rewrite, types, walk

NAME = "linalg.generic"


class Operand(NamedTuple):
    value: ir.Value
    map: ir.AffineMap

    @property
    def axes(self) -> dict[int, int]:
        """The loops whose induction variable is an index as it stands, and the axis that each
        indexes.
        """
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

    def extent(self, loop: int) -> build.Extent:
        """Build the trip count of a loop."""
        places = [(x.value, x.axes[loop]) for x in self.operands if loop in x.axes]
        static = [(x, axis) for x, axis in places if types.shape(x.type)[axis] != types.DYNAMIC]
        return build.dim(*(static or places)[0])


def iv(loop: int) -> ir.Value:
    return build.value("linalg.index", [], types.index(), {"dim": build.i64(loop)})


def ivs_read(body: ir.Block) -> list[tuple[ir.Operation, int]]:
    """Return each `linalg.index` of a body, with its loop."""
    found = (op for op in walk.ops(body) if op.name == "linalg.index")
    return [(op, ir.IntegerAttr(op.attributes["dim"]).value) for op in found]


def create(
    inputs: Sequence[Operand], outputs: Sequence[Operand], body: linalg.Body
) -> ir.Operation:
    """Build a generic. A loop is parallel if no two iterations can write the same element."""
    parallel = set.intersection(*(set(output.axes) for output in outputs))
    return linalg.generic(
        [x.value for x in inputs],
        [x.value for x in outputs],
        [x.map for x in (*inputs, *outputs)],
        [loop not in parallel for loop in range(outputs[0].map.n_dims)],
        body,
    )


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
        inputs.append(Operand(window, linalg.projection(old.rank, free)))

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
        used = [*op.operands, *(walk.captured(op) if len(op.regions) else ())]
        sources.update(dict.fromkeys(op.results, used))
    live: set[ir.Value] = set()
    pending = generic.yields[:count]
    while pending:
        if (value := pending.pop()) not in live:
            live.add(value)
            pending += sources.get(value, ())
    return live
