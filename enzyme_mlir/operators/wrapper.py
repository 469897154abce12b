"""The public function that does all of an operator's work, and the arrays that it exchanges."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
from mlir import ir

from enzyme_mlir.autodiff.prepare.normalize import mark_distinct
from enzyme_mlir.ir import buffers, build, rewrite, types, walk
from enzyme_mlir.operators.problem import Part, Problem
from enzyme_mlir.operators.scope import Scope, arguments_of, new_function, parameter, static_shape
from enzyme_mlir.operators.sweeps import call_on_copies
from enzyme_mlir.runtime.arguments import Array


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
        return len(self.leading) + len(static_shape(*self.parts))

    @property
    def dtype(self) -> np.dtype[np.generic]:
        return self.like.slot.element

    @property
    def type(self) -> ir.Type:
        leading = [types.DYNAMIC if n is None else n for n in self.leading]
        return types.memref([*leading, *static_shape(*self.parts)], self.like.element)

    def shape(self, shapes: Mapping[Part, tuple[int, ...]], batch: int) -> tuple[int, ...]:
        leading = (batch if n is None else n for n in self.leading)
        return (*leading, *(n for part in self.parts for n in shapes[part]))


Tree = Port | tuple["Tree", ...]


def leaves(tree: Tree) -> list[Port]:
    return [tree] if isinstance(tree, Port) else [port for each in tree for port in leaves(each)]


@dataclass
class Interface:
    """What a wrapper takes and gives.

    It takes the function's arguments, the seeds, the extents of a `Scope`, a buffer for each result
    that is an array, and constant arrays. It returns the results that are numbers.
    """

    orders: Sequence[Tree]
    """The value, if that is wanted, and the derivatives, lowest first."""
    seeds: Sequence[Port] = ()
    with_arguments: bool = True
    symbol: str = field(init=False, default="")

    @property
    def results(self) -> list[Port]:
        return leaves(tuple(self.orders))


class Wrapper:
    """A wrapper that is being built, with a buffer for each seed and result."""

    def __init__(self, problem: Problem, interface: Interface) -> None:
        arguments = arguments_of(problem) if interface.with_arguments else []
        self.seeds = [
            parameter(port.type) if port.rank else self._box(port, parameter(port.like.element))
            for port in interface.seeds
        ]
        self.scope = Scope(problem, arguments)
        self.results = [
            parameter(port.type) if port.rank else self._box(port) for port in interface.results
        ]
        self.returned: list[ir.Value] = []
        """What it returns after the numbers."""
        self.constants: list[Array] = []
        """What it takes last."""
        self._entry = ir.InsertionPoint.current.block

    @staticmethod
    def _box(port: Port, number: ir.Value | None = None) -> ir.Value:
        box = buffers.allocate([], port.like.element, "memref.alloca")
        if number is not None:
            buffers.write(number, box)
        return box

    def table(self, array: Array) -> ir.Value:
        """Add a parameter for a constant array of rank 1, of floats or unsigned integers."""
        self.constants.append(array)
        element = ir.Type.parse(array.dtype.name.replace("uint", "i").replace("float", "f"))
        return self._entry.add_argument(
            types.memref([array.size], element), self._entry.owner.location
        )


@contextmanager
def new_wrapper(problem: Problem, interface: Interface, name: str) -> Iterator[Wrapper]:
    with new_function(problem, f"{problem.signature.name}_{name}") as function:
        wrapper = Wrapper(problem, interface)
        yield wrapper
        pairs = zip(wrapper.results, interface.results, strict=True)
        numbers = [buffers.load(box, []) for box, port in pairs if not port.rank]
        build.op("func.return", [*numbers, *wrapper.returned])
    interface.symbol = _publish(function)


def add_measure(problem: Problem) -> str | None:
    """Add a function that returns the dynamic extents of the results, if there are any."""
    if all(part.argument is not None or part.size is not None for part in problem.outputs):
        return None
    with new_function(problem, f"{problem.signature.name}_extents") as function:
        with call_on_copies(problem, arguments_of(problem)) as results:
            extents = [n for result in results for n in build.dims(result)]
        build.op("func.return", build.split_extents(extents)[1])
    return _publish(function)


def _publish(function: ir.Operation) -> str:
    rewrite.discard(function, "sym_visibility")
    arguments = enumerate(walk.body(function).arguments.types)
    mark_distinct(function, [i for i, type_ in arguments if types.is_memref(type_)])
    return walk.symbol_name(function)
