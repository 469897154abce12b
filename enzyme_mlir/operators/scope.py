"""The values that every generated function has at hand, and buffers shaped like the parts."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial, reduce

from mlir import ir

from enzyme_mlir.ir import buffers, build, types, walk
from enzyme_mlir.ir.build import Extent
from enzyme_mlir.operators.problem import Part, Problem


def static_shape(*parts: Part) -> list[int]:
    return [types.DYNAMIC if n is None else n for part in parts for n in part.slot.shape]


def buffer_type(part: Part) -> ir.Type:
    return types.memref(static_shape(part), part.element)


@contextmanager
def new_function(problem: Problem, name: str) -> Iterator[ir.Operation]:
    """Add a private function, and build in it. It gets its type from what is built."""
    with ir.InsertionPoint(problem.module.body):
        function = build.function(name, [], [])
    ir.SymbolTable(problem.module.operation).insert(function)
    entry = walk.body(function)
    with ir.InsertionPoint(entry):
        yield function
    returned = [value.type for value in walk.terminator(entry).operands]
    type_ = ir.FunctionType.get(list(entry.arguments.types), returned)
    function.attributes["function_type"] = ir.TypeAttr.get(type_)


def parameter(type_: ir.Type) -> ir.Value:
    """Add an argument to the function that is being built."""
    entry = ir.InsertionPoint.current.block
    return entry.add_argument(type_, entry.owner.location)


def arguments_of(problem: Problem) -> list[ir.Value]:
    """Add a parameter for each argument of the user's function."""
    return list(map(parameter, problem.type.inputs))


class Scope:
    """The function's arguments, and a parameter for each dynamic extent of its parts."""

    def __init__(self, problem: Problem, arguments: Sequence[ir.Value]) -> None:
        self.arguments = arguments
        self.operands = list(self.arguments)
        self.extents: dict[Part, list[Extent]] = {}
        for part in problem.parts:
            dynamic = [parameter(types.index()) for n in part.slot.shape if n is None]
            self.extents[part] = build.join_extents(static_shape(part), dynamic)
            self.operands += dynamic

    def size(self, part: Part) -> Extent:
        return product(self.extents[part])

    @contextmanager
    def scratch(self, parts: Sequence[Part], width: int = 1) -> Iterator[list[ir.Value]]:
        """Allocate a buffer for each part. Above width 1 it has a last dimension of lanes."""
        lanes = [width] * (width > 1)
        made = [buffers.allocate([*self.extents[part], *lanes], part.element) for part in parts]
        yield made
        for buffer in made:
            buffers.free(buffer)


def product(extents: Sequence[Extent]) -> Extent:
    static, dynamic = build.split_extents(extents)
    known: Extent = math.prod(n for n in static if n != types.DYNAMIC)
    return reduce(partial(build.arith, "muli"), dynamic, known)


def reshaped(buffer: ir.Value, extents: Sequence[Extent]) -> ir.Value:
    """View a row-major buffer with another shape."""
    strides = [product(extents[axis + 1 :]) for axis in range(len(extents))]
    type_ = types.memref(build.split_extents(extents)[0], types.element(buffer.type))
    view = buffers.Slice([0], list(extents), strides)
    return view.apply("memref.reinterpret_cast", [buffer], type_)


def copy(source: ir.Value, target: ir.Value) -> None:
    build.op("memref.copy", [source, target])
