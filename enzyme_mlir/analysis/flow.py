"""Dependence graphs. Activity and lanes are both questions of reachability in one.

The nodes are values, with one node for all the handles of a memory. Loops need no fixpoint of their
own, because their carries are cycles in the graph. A call gets the edges of its callee's summary.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from enum import Enum
from functools import cached_property
from typing import NamedTuple, Self

from mlir import ir

from enzyme_mlir.analysis import behaviour, joins
from enzyme_mlir.analysis.aliasing import Aliasing, Memory, ModuleAliasing
from enzyme_mlir.analysis.calls import Summaries
from enzyme_mlir.ir import types, walk

Node = Hashable
Spread = Callable[[tuple[int, ...]], Sequence[int]]
"""Takes the positions of some operands of an op, and returns those of the results they reach."""


class Hidden(Enum):
    """Nodes that every function shares with its callers, without passing them."""

    SHADOWED = "memory whose shadow is given beside it"
    OUTSIDE = "what external functions remember between calls"
    CALL = "the call itself"


class Port(NamedTuple):
    is_result: bool
    position: int


Summary = frozenset[tuple[Port | Hidden, Port | Hidden]]


class Marks(NamedTuple):
    """The arguments and results of a function that are active, or that have lanes."""

    arguments: tuple[int, ...]
    results: tuple[int, ...]

    @staticmethod
    def of(call: ir.Operation, marked: Container[ir.Value]) -> Marks:
        return Marks(positions(call.operands, marked), positions(call.results, marked))


def values_of(nodes: Iterable[Node]) -> set[ir.Value]:
    """Return the values among `nodes`, and the handles of the memories."""
    groups = (node.values if isinstance(node, Memory) else [node] for node in nodes)
    return {value for group in groups for value in group if isinstance(value, ir.Value)}


def positions(values: Iterable[Node], marked: Container[Node]) -> tuple[int, ...]:
    return tuple(i for i, value in enumerate(values) if value in marked)


def reachable(
    edges: Mapping[Node, Sequence[Node]], starts: Iterable[Node], seen: set[Node] | None = None
) -> set[Node]:
    """Given `seen`, an earlier result for the same edges, extend that."""
    seen = set() if seen is None else seen
    work = [x for x in starts if x not in seen]
    seen.update(work)
    while work:
        for node in edges.get(work.pop(), ()):
            if node not in seen:
                seen.add(node)
                work.append(node)
    return seen


def spread(
    edges: Mapping[Node, Sequence[Node]],
    starts: Sequence[Node],
    spreads: Mapping[ir.Operation, Spread],
) -> set[Node]:
    """Like `reachable`, but ask the ops in `spreads` for their own edges, the earliest first.

    So an op is asked about only some of the operands that are reached only in a loop that holds it.
    """
    if not spreads:
        return reachable(edges, starts)
    ops, askers = list(spreads), dict[Node, list[int]]()
    for position, op in enumerate(ops):
        for operand in op.operands:
            askers.setdefault(operand, []).append(position)
    asked = {x for op in ops for x in op.results}
    reached, work, pending = set[Node](), list(starts), list(range(len(ops)))
    while work or pending:
        if not work:
            op = ops[position := heapq.heappop(pending)]
            if pending[:1] != [position]:
                work = [op.results[i] for i in spreads[op](positions(op.operands, reached))]
        elif (node := work.pop()) not in reached:
            reached.add(node)
            diverges = isinstance(node, ir.Operation)
            work += (x for x in edges.get(node, ()) if diverges or x not in asked)
            for position in askers.get(node, ()):
                heapq.heappush(pending, position)
    return reached


class Graph:
    """The dependences within one function. Subclasses say what each op adds."""

    def __init__(self, aliasing: Aliasing, summaries: Summaries[Summary]) -> None:
        self.aliasing = aliasing
        self.function = aliasing.function
        self._summaries = summaries
        self.successors: dict[Node, list[Node]] = {}
        self.arguments = self.nodes(walk.body(self.function).arguments)
        self.results = self.nodes(walk.terminator(walk.body(self.function)).operands)
        for op in aliasing.ops:
            if op.name in joins.STRUCTURED:
                self.add_structured(op)
            elif (callee := aliasing.module.symbols.callee(op)) is not None:
                self.add_call(op, summaries[callee])
            else:
                self.add_op(op)

    @classmethod
    def summaries(cls, module: ModuleAliasing) -> Summaries[Summary]:
        table: Summaries[Summary] = Summaries(
            module.symbols, frozenset(), lambda function: cls(module.of(function), table).summary()
        )
        return table

    def of(self, callee: ir.Operation) -> Self:
        return type(self)(self.aliasing.module.of(callee), self._summaries)

    def uses(self, callee: ir.Operation, hidden: Hidden) -> bool:
        """Whether `callee`, or what it calls, has an edge from `hidden` to itself."""
        return (hidden, hidden) in self._summaries[callee]

    def node(self, value: ir.Value) -> Node:
        return self.aliasing.memory(value) if types.is_handle(value.type) else value

    def nodes(self, values: Iterable[ir.Value]) -> list[Node]:
        return [self.node(value) for value in values]

    def connect(self, sources: Iterable[Node], targets: Sequence[Node]) -> None:
        if targets:
            for source in sources:
                self.successors.setdefault(source, []).extend(targets)

    @cached_property
    def predecessors(self) -> dict[Node, list[Node]]:
        found: dict[Node, list[Node]] = {}
        for source, targets in self.successors.items():
            for target in targets:
                found.setdefault(target, []).append(source)
        return found

    def add_structured(self, op: ir.Operation) -> None:
        for join in joins.joins(op):
            self.connect(self.nodes(use.value for use in join.sources), self.nodes(join.targets))

    def add_call(self, op: ir.Operation, summary: Summary) -> None:
        ports = _ports(op, self.nodes(op.operands), self.nodes(op.results))
        for source, target in summary:
            self.connect([ports[source]], [ports[target]])

    def add_op(self, op: ir.Operation) -> None:
        """Make all that an op produces depend on all that it is given, its regions included."""
        made = [*self.nodes(walk.defined(op)), *self.aliasing.own_effects(op).writes]
        self.connect(self.nodes(behaviour.given_to(op)), made)

    def summary(self) -> Summary:
        ports = _ports(self.function, self.arguments, self.results)
        found = set()
        for source, start in ports.items():
            reached = reachable(self.successors, self.successors.get(start, ()))
            for target, end in ports.items():
                connected = end in reached or (end == start and source != target)
                if connected and self._can_flow(source, start, target, end):
                    found.add((source, target))
        return frozenset(found)

    @staticmethod
    def _can_flow(source: Port | Hidden, start: Node, target: Port | Hidden, end: Node) -> bool:
        """A value only enters by an argument and leaves by a result. Memory goes both ways."""
        if isinstance(source, Port) and source.is_result and isinstance(start, ir.Value):
            return False
        return not (isinstance(target, Port) and not target.is_result and isinstance(end, ir.Value))


def _ports(
    call: ir.Operation, arguments: Sequence[Node], results: Sequence[Node]
) -> dict[Port | Hidden, Node]:
    ports: dict[Port | Hidden, Node] = {hidden: hidden for hidden in Hidden}
    ports[Hidden.CALL] = call
    ports.update((Port(False, i), node) for i, node in enumerate(arguments))
    ports.update((Port(True, i), node) for i, node in enumerate(results))
    return ports
