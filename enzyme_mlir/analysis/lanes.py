"""Which values of a batched function differ from lane to lane, and which ops diverge.

An op is a node of the graph too. Lanes reach it when the lanes may take different paths through it,
or need different shapes or handles inside it. Such an op has to run once for each lane.
"""

from __future__ import annotations

from collections.abc import Mapping

from mlir import ir

from enzyme_mlir.analysis import behaviour, flow, joins
from enzyme_mlir.analysis.aliasing import Memory
from enzyme_mlir.analysis.flow import Marks, Node, Spread
from enzyme_mlir.ir import types, walk

_SHAPE_FROM_TENSORS = frozenset({"enzyme", "linalg"})
"""Dialects in which no scalar operand decides the shape of a result."""

_HANDLE_SOURCES = frozenset(
    {*behaviour.ALLOCATIONS, *behaviour.STRIDED_VIEWS, "enzyme.pop", "memref.load", "ub.poison"}
)
"""The ops that can make a handle with lanes."""


def _is_ragged(type_: ir.Type) -> bool:
    """Whether lanes of this type may fail to fit side by side."""
    return types.is_handle(type_) or types.is_dynamic(type_) or types.is_aggregate(type_)


def _is_single(memory: Memory) -> bool:
    """Whether the memory is one container for all lanes, which they must use in step."""
    kinds = (value.type for value in memory.values)
    return any(types.is_stack(kind) or types.holds_handles(kind) for kind in kinds)


class LaneGraph(flow.Graph):
    def add_structured(self, op: ir.Operation) -> None:
        super().add_structured(op)
        for join in joins.joins(op):
            targets = self.nodes(join.targets)
            self.connect(targets, targets)
        self.connect(joins.controls(op), [op])
        self._add_divergence(op)

    def add_call(self, op: ir.Operation, summary: flow.Summary) -> None:
        super().add_call(op, summary)
        self._add_divergence(op)

    def add_op(self, op: ir.Operation) -> None:
        if op.name in behaviour.SHAPE_QUERIES:
            self.connect(list(op.operands)[1:], list(op.results))
            return
        if op.name == "linalg.generic" and len(op.results):
            # Batched, it has one more loop, and its body still sees the elements of a single lane.
            self.connect(self.nodes(walk.inputs(op)), list(op.results))
            return
        super().add_op(op)
        if len(op.regions):
            made = [*self.nodes(op.results), *self.aliasing.effects(op).writes]
            self.connect(self.nodes(walk.captured(op)), made)
            self._add_divergence(op)
        self.connect(self._deciders(op), [op.parent])

    def _add_divergence(self, op: ir.Operation) -> None:
        effects = self.aliasing.effects(op)
        self.connect([op], [*self.nodes(op.results), *effects.writes])
        if (
            effects.frees
            or any(map(_is_single, effects.writes | effects.reads))
            or any(_is_ragged(result.type) for result in op.results)
        ):
            self.connect([op], [op.parent])

    def _deciders(self, op: ir.Operation) -> list[Node]:
        """Return the operands that decide which handle, or what shape, `op` works with."""
        name = behaviour.role(op)
        if name == "memref.extract_strided_metadata" and not walk.is_used(op.results[0]):
            return []
        kinds = [operand.type for operand in op.operands]
        if any(types.is_pointer(x) or types.is_aggregate(x) for x in [*kinds, *op.results.types]):
            return self.nodes([*op.operands, *op.results])
        if name not in _HANDLE_SOURCES and (made := behaviour.handles(op.results)):
            return self.nodes(made)
        if name in ("memref.load", "memref.store"):
            decides = types.holds_handles(kinds[name == "memref.store"])
        elif name == behaviour.REINTERPRET:
            decides = True
        elif name == "tensor.insert" or behaviour.dialect(name) in _SHAPE_FROM_TENSORS:
            decides = False
        else:
            decides = any(_is_ragged(result.type) for result in op.results)
        if not decides:
            return []
        if name in ("func.call", "tensor.reshape"):
            return self.nodes(op.operands)
        integers = (ir.IndexType, ir.IntegerType)
        return [x for x, kind in zip(op.operands, kinds, strict=True) if isinstance(kind, integers)]


class Lanes:
    """The values with lanes and the divergent ops, given the arguments and results with lanes."""

    def __init__(
        self, graph: LaneGraph, marks: Marks, spreads: Mapping[ir.Operation, Spread]
    ) -> None:
        self.aliasing = graph.aliasing
        starts = [graph.arguments[i] for i in marks.arguments]
        starts += [x for i in marks.results if isinstance(x := graph.results[i], Memory)]
        reached = flow.spread(graph.successors, starts, spreads)
        self.values = flow.values_of(reached)
        self.divergent = {node for node in reached if isinstance(node, ir.Operation)}
        self.results = flow.positions(graph.results, reached)
        """The results of the function that have lanes."""

    def culprit(self) -> ir.Operation:
        """Return an op that is a cause of divergence, the likeliest one first."""
        inside = [op for op in self.aliasing.ops if op.parent in self.divergent]
        makers = [
            op for op in inside if any(x in self.values for x in behaviour.handles(op.results))
        ]
        rigid = [op for op in makers if op.name not in _HANDLE_SOURCES or "llvm." in op.name]
        rigid += [
            op
            for op in inside
            if any(x in self.values and types.is_aggregate(x.type) for x in op.results)
        ]
        calls = [op for op in self.aliasing.ops if op in self.divergent]
        return (rigid or calls or [self.aliasing.function])[0]
