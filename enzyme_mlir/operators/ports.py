"""How the seeds and results of each operator are named, shaped and nested."""

from __future__ import annotations

from collections.abc import Callable

from enzyme_mlir.dialect.requests import Mode
from enzyme_mlir.operators.problem import Part, Problem
from enzyme_mlir.operators.wrapper import Port, Tree

Make = Callable[[Part], Tree]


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


def first_derivative(problem: Problem, mode: Mode) -> Tree:
    """That in scalars, in forward mode, or that of a scalar."""
    if mode is Mode.REVERSE:
        return by_input(problem, shaped_like("gradient"))
    return by_output(problem, lambda y: by_input(problem, lambda _: shaped_like("derivative")(y)))


def blocks_of(problem: Problem, what: str) -> Make:
    """Return what gives the blocks of a matrix in the rows of a part, each of the wider type."""

    def block(row: Part, column: Part) -> Port:
        wider = max(row, column, key=lambda part: part.slot.element.itemsize)
        return Port(f"the {what} of {row.name} and {column.name}", (row, column), wider)

    return lambda row: by_input(problem, lambda column: block(row, column))
