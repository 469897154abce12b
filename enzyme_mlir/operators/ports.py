"""How the seeds and results of each operator are named, shaped and nested."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from mlir import ir

from enzyme_mlir.dialect.requests import Mode
from enzyme_mlir.ir import types
from enzyme_mlir.operators.problem import Part, Problem, widest


@dataclass(frozen=True, eq=False)
class Port:
    """A seed or a result, whose shape is those of `parts` in a row. At rank 0 it is a number."""

    name: str
    parts: tuple[Part, ...]
    like: Part
    """Has its element type."""
    leading: tuple[int | None, ...] = ()
    """Dimensions before those of the parts. None is the length of a batch."""

    @property
    def rank(self) -> int:
        return len(self.leading) + sum(len(part.slot.shape) for part in self.parts)

    @property
    def dtype(self) -> np.dtype[np.generic]:
        return self.like.slot.element

    @property
    def type(self) -> ir.Type:
        leading = [types.DYNAMIC if n is None else n for n in self.leading]
        extents = [n for part in self.parts for n in part.static_shape]
        return types.memref(leading + extents, self.like.element)

    def shape(self, shapes: Mapping[Part, tuple[int, ...]], batch: int) -> tuple[int, ...]:
        leading = (batch if n is None else n for n in self.leading)
        return (*leading, *(n for part in self.parts for n in shapes[part]))


Tree = Port | tuple["Tree", ...]
Make = Callable[[Part], Tree]


def leaves(tree: Tree) -> list[Port]:
    return [tree] if isinstance(tree, Port) else [port for each in tree for port in leaves(each)]


def by_input(problem: Problem, make: Make) -> Tree:
    """There is a tuple exactly if `wrt` is a sequence."""
    trees = tuple(map(make, problem.inputs))
    return trees if problem.has_several_inputs else trees[0]


def by_output(problem: Problem, make: Make) -> Tree:
    trees = tuple(map(make, problem.active))
    return trees if len(trees) > 1 else trees[0]


def shaped_like(what: str, batch: bool = False) -> Callable[[Part], Port]:
    return lambda part: Port(f"the {what} of {part.name}", (part,), part, (None,) * batch)


def value(problem: Problem) -> Tree:
    ports = tuple(map(shaped_like("value"), problem.outputs))
    return ports if len(ports) > 1 else ports[0]


def derivative(problem: Problem, mode: Mode, order: int = 1) -> Tree:
    """That in scalars, in forward mode, or that of a scalar."""
    if mode is Mode.REVERSE:
        return by_input(problem, shaped_like("gradient"))
    port = shaped_like("derivative" if order == 1 else "second derivative")

    def nested(output: Part, depth: int = order) -> Tree:
        return by_input(problem, lambda _: nested(output, depth - 1)) if depth else port(output)

    return by_output(problem, nested)


def blocks(problem: Problem, by_row: Callable[[Problem, Make], Tree]) -> Tree:
    """Those of a matrix, each of the wider type of its row and its column."""

    def block(row: Part, column: Part) -> Port:
        name = f"the {problem.operator} of {row.name} and {column.name}"
        return Port(name, (row, column), widest(row, column))

    return by_row(problem, lambda row: by_input(problem, lambda column: block(row, column)))
