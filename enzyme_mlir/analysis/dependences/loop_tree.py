"""A nest of loops with affine bounds as a tree, which can be rearranged before any IR changes.

A statement is a node that writes, with all the nodes that compute its operands.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from mlir import ir

from enzyme_mlir.analysis.calls import post_order
from enzyme_mlir.analysis.dependences.model import RANGING
from enzyme_mlir.analysis.polynomials import MAX, MIN, Interval, Polynomial, Symbol
from enzyme_mlir.analysis.reductions import Step
from enzyme_mlir.ir import types


class Irregular(Exception):
    """Says why a nest cannot be rearranged."""


def fresh_symbol(depth: int = 0) -> Symbol:
    return Symbol(Interval(MIN, MAX), depth, 0, operation=RANGING)


@dataclass(eq=False)
class Temporary:
    """A buffer that the nest does not have yet, with an entry for each iteration of `loops`."""

    entry: ir.Type
    loops: Sequence[Loop] = ()


Buffer = ir.Value | Temporary


class Place(NamedTuple):
    buffer: Buffer
    subscripts: tuple[Polynomial | None, ...] = ()
    """None where it is not affine. Lanes, which are read and written whole, have none."""

    def varies_with(self, loop: Loop) -> bool:
        return any(x is None or loop.index in x.symbols for x in self.subscripts)

    def slopes(self, loop: Loop) -> list[int]:
        """Return the factor of the loop's index in each subscript that is affine."""
        return [x.terms.get((loop.index,), 0) for x in self.subscripts if x is not None]


@dataclass(eq=False)
class Node:
    """An op that is kept as it is. The others below are built anew from their fields."""

    op: ir.Operation
    operands: Sequence[ir.Value] = ()
    results: Sequence[ir.Value] = ()
    reads: Sequence[Place] = ()
    writes: Sequence[Place] = ()


class Load(Node):
    """`results[0] = reads[0]`, at affine subscripts."""


class Store(Node):
    """`writes[0] = operands[0]`, at affine subscripts."""


@dataclass(eq=False, kw_only=True)
class Copy(Node):
    """`writes[0] = reads[0]`, which has the type `entry`."""

    entry: ir.Type


@dataclass(eq=False, kw_only=True)
class InductionVariable(Node):
    """`results[0] = value`."""

    value: Polynomial


@dataclass(eq=False)
class Loop:
    op: ir.Operation
    index: Symbol
    lower: Polynomial
    upper: Polynomial
    is_reversed: bool = False
    body: list[Loop | Node] = field(default_factory=list)

    def nodes(self, around: tuple[Loop, ...] = ()) -> Iterator[tuple[Node, tuple[Loop, ...]]]:
        """Yield the nodes in this loop in order, each with the loops around it."""
        for child in self.body:
            path = (*around, self)
            yield from child.nodes(path) if isinstance(child, Loop) else [(child, path)]


class Site(NamedTuple):
    """Where a node stands."""

    position: int
    loops: tuple[Loop, ...]


@dataclass(eq=False)
class Statement:
    sites: dict[Node, Site]
    """Its nodes, in order. The last one writes."""

    @cached_property
    def last(self) -> Node:
        return next(reversed(self.sites))

    @property
    def loops(self) -> tuple[Loop, ...]:
        return self.sites[self.last].loops

    @cached_property
    def total(self) -> Node | None:
        """The load of the element that this statement then stores, if it has one."""
        inner = [x for x, site in self.sites.items() if site.loops == self.loops]
        loads = [x for x in inner if isinstance(x, Load) and x.reads == self.last.writes]
        return loads[0] if len(loads) == 1 and isinstance(self.last, Store) else None

    @cached_property
    def step(self) -> Step | None:
        """What is done to `total`, if that is a step of a reduction and nothing else sees it."""
        if self.total is None:
            return None
        return Step.between(self.total.results[0], self.last.operands[0])

    @property
    def is_reorderable(self) -> bool:
        return self.step is not None and self.step.is_reorderable


def statements_of(root: Loop) -> list[Statement]:
    sites = {node: Site(k, loops) for k, (node, loops) in enumerate(root.nodes())}
    definers: dict[tuple[ir.Value, Loop], Node] = {}
    sources: dict[Node, list[Node]] = {}
    for node, (_, loops) in sites.items():
        found = (
            next(filter(None, (definers.get((x, loop)) for loop in reversed(loops))), None)
            for x in node.operands
        )
        sources[node] = list(filter(None, found))
        definers.update(((x, loops[-1]), node) for x in node.results)
    slices = (post_order([node], sources.__getitem__) for node in sites if node.writes)
    return [Statement({x: sites[x] for x in sorted(s, key=sites.__getitem__)}) for s in slices]


def bounding_box(loops: Sequence[Loop]) -> list[tuple[Polynomial, Polynomial]]:
    """Return for each of these nested loops a range that holds its own in every iteration."""
    return [
        (extremes(loop.lower, loops[:depth])[0], extremes(loop.upper, loops[:depth])[1])
        for depth, loop in enumerate(loops)
    ]


def extremes(value: Polynomial, loops: Sequence[Loop]) -> tuple[Polynomial, Polynomial]:
    """Bound an affine `value` from below and above, over all iterations of these nested loops."""
    low = high = value
    for loop in reversed(loops):
        ends = (loop.index, loop.lower, loop.upper - 1)
        low, high = least(low, *ends), -least(-high, *ends)
    return low, high


def least(value: Polynomial, index: Symbol, first: Polynomial, last: Polynomial) -> Polynomial:
    """Return the least that an affine `value` is while `index` runs from `first` to `last`."""
    return value.substitute(index, first if value.terms.get((index,), 0) > 0 else last)


def is_number(type_: ir.Type) -> bool:
    """Whether this is a float or an integer, or the lanes of one."""
    if types.is_memref(type_) or types.is_dynamic(type_) or len(types.shape(type_)) > 1:
        return False
    return isinstance(types.element(type_), (ir.FloatType, ir.IntegerType, ir.IndexType))
