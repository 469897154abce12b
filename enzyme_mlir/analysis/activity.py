"""Activity: a value needs a derivative if it depends on an active input and an output needs it."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import chain

from mlir import ir

from enzyme_mlir.analysis import behaviour, flow
from enzyme_mlir.analysis.aliasing import Memory
from enzyme_mlir.analysis.flow import Hidden, Marks, Node
from enzyme_mlir.analysis.generated_inactive import INACTIVE_OPS
from enzyme_mlir.dialect.marks import VARYING
from enzyme_mlir.ir import hlo, types, walk
from enzyme_mlir.ir.linalg import Generic


class ActivityGraph(flow.Graph):
    """Edges follow derivatives: none leaves a comparison, a rounding or an inactive call.

    Integers have edges like any value, so a float that hides in one through a bitcast is still seen
    to be active, and is refused instead of being taken for a constant.
    """

    def add_op(self, op: ir.Operation) -> None:
        name = behaviour.role(op)
        if name in INACTIVE_OPS:
            return
        if behaviour.is_arithmetic(name):
            self.connect(op.operands, list(op.results))
            return
        if name == behaviour.SHADOWED or behaviour.SHADOW_MARK in op.attributes:
            group = [Hidden.SHADOWED, *self.nodes(op.results if name == behaviour.SHADOWED else ())]
            self.connect(group, group)
            return
        if name in behaviour.LOADS or name in behaviour.STORES:
            made = [*self.nodes(op.results), *self.aliasing.own_effects(op).writes]
            self.connect([self.node(op.operands[0])], made)
            return
        if name in behaviour.VIEWS and types.is_handle(op.result.type):
            return
        if name in behaviour.ALLOCATIONS:
            return
        if name in behaviour.BYTE_COPIES or name in behaviour.BYTE_FILLS:
            self.connect([self.node(op.operands[1])], [self.node(op.operands[0])])
            return
        if name.startswith(hlo.PREFIXES) and name != "stablehlo.bitcast_convert":
            self._add_stablehlo(op)
            return
        if name == "linalg.generic" and len(op.results):
            self._add_generic(Generic(op))
            return
        if name in behaviour.CALLS:
            if self.aliasing.module.symbols.is_inactive_call(op):
                return
            if self.aliasing.module.symbols.ruled_callee(op) is not None:
                self._add_ruled_call(op)
                return
            self.connect(self.nodes(op.operands), [Hidden.OUTSIDE])
            made = [*self.nodes(op.results), *self.aliasing.own_effects(op).writes]
            self.connect([Hidden.OUTSIDE], made)
        super().add_op(op)

    def _add_ruled_call(self, op: ir.Operation) -> None:
        """Whatever the body does, a rule may take each float it is given to each it makes."""
        given, made = (
            [x for x in side if types.is_differentiable(x.type)]
            for side in (op.operands, op.results)
        )
        writes = self.aliasing.own_effects(op).writes
        written = [x for x in self.nodes(given) if x in writes]
        self.connect(self.nodes(given), [*self.nodes(made), *written])

    def _add_stablehlo(self, op: ir.Operation) -> None:
        """Only a bitcast takes a derivative to an integer or back: an index carries none."""
        given, made = walk.inputs(op), list(op.results)
        if op.name == "stablehlo.custom_call" and VARYING in op.attributes:
            made = [made[i] for i in walk.integers(op, VARYING)]
        for integral in (False, True):
            sources, targets = (
                [x for x in side if isinstance(hlo.element_type(x), ir.IntegerType) == integral]
                for side in (given, made)
            )
            self.connect(sources, targets)

    def _add_generic(self, generic: Generic) -> None:
        """Follow each operand through the body, so that an index beside a value stays inactive."""
        for operand, element in zip(generic.operands, generic.arguments, strict=True):
            self.connect([self.node(operand.value)], [element])
        parts = (generic.outputs, generic.previous, generic.yields, generic.op.results)
        for output, previous, yielded, result in zip(*parts, strict=True):
            self.connect([yielded], [result])
            if not output.is_visited_once:
                self.connect([output.value], [result])
                self.connect([yielded], [previous])


class Activity:
    """The active values of a function, given its active arguments and results.

    Memory that the caller has a shadow for is active throughout. Other memory is active as a whole
    or not at all.
    """

    def __init__(self, graph: ActivityGraph, marks: Marks) -> None:
        self.graph = graph
        self.marks = marks
        self.aliasing = graph.aliasing
        inputs = [graph.arguments[i] for i in marks.arguments]
        outputs = [graph.results[i] for i in marks.results]
        both = [Hidden.SHADOWED, *(x for x in inputs + outputs if isinstance(x, Memory))]
        # What is written through a handle of unknown origin may be read anywhere.
        foreign = [memory for memory in self.aliasing.memories() if memory.foreign]
        self.varied = flow.reachable(graph.successors, inputs + both)
        self.useful = flow.reachable(graph.predecessors, [*outputs, *both, *foreign])
        self._nodes: set[Node] = self.varied & self.useful
        self.values = flow.values_of(self._nodes)

    def marks_of(self, call: ir.Operation) -> Marks:
        return Marks.of(call, self.values)

    def positions(self, values: Iterable[ir.Value]) -> tuple[int, ...]:
        return flow.positions(values, self.values)

    def is_needed(self, op: ir.Operation) -> bool:
        """Whether `op` itself, leaving its regions aside, has a derivative."""
        if any(result in self.values for result in op.results):
            return op.name != "memref.extract_strided_metadata" or walk.is_used(op.results[0])
        effects = self.aliasing.own_effects(op)
        if behaviour.role(op) in behaviour.CALLS:
            if self.aliasing.module.symbols.is_inactive_call(op):
                return False
            if any(types.is_handle(x.type) and x in self.values for x in op.operands):
                return True
        return not self._nodes.isdisjoint(effects.writes | effects.frees)


def with_ancestors(ops: Iterable[ir.Operation]) -> set[ir.Operation]:
    found = set(ops)
    for block in {op.block for op in found}:
        owner = block.owner.operation
        for parent in chain([owner], walk.ancestors(owner)):
            if parent in found:
                break
            found.add(parent)
    return found
