"""The values that every generated function has at hand, and buffers shaped like the parts."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from mlir import ir

from enzyme_mlir.ir import buffers, build, remarks, rewrite, types, walk
from enzyme_mlir.ir.build import Extent
from enzyme_mlir.operators.problem import Part, Problem


@contextmanager
def new_function(problem: Problem, suffix: str) -> Iterator[ir.Operation]:
    """Add a private function at the location of the user's, and build in it.

    It gets its type from what is built, and what it allocates is freed for it.
    """
    with problem.module.context, remarks.scaffolding(problem.function):
        with ir.InsertionPoint(problem.module.body):
            function = build.function(f"{problem.signature.name}_{suffix}", [], [])
        ir.SymbolTable(problem.module.operation).insert(function)
        with ir.InsertionPoint(walk.body(function)):
            yield function
        rewrite.refresh_signature(function)
        buffers.free_locals(function)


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
            self.extents[part] = build.join_extents(part.static_shape, dynamic)
            self.operands += dynamic

    def size(self, part: Part) -> Extent:
        return build.product(self.extents[part])

    def scratch(self, parts: Sequence[Part], width: int = 1) -> list[ir.Value]:
        """Allocate a buffer for each part. Above width 1 it has a last dimension of lanes."""
        lanes = [width] * (width > 1)
        return [buffers.allocate([*self.extents[part], *lanes], part.element) for part in parts]


def reshaped(buffer: ir.Value, extents: Sequence[Extent]) -> ir.Value:
    """View a row-major buffer with another shape."""
    strides = [build.product(extents[axis + 1 :]) for axis in range(len(extents))]
    type_ = types.memref(build.split_extents(extents)[0], types.element(buffer.type))
    view = buffers.Slice([0], list(extents), strides)
    return view.apply("memref.reinterpret_cast", [buffer], type_)


def copy(source: ir.Value, target: ir.Value) -> None:
    build.op("memref.copy", [source, target])
