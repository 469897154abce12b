"""What an operator differentiates: the role of each argument and result of a function."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from types import NoneType
from typing import TypedDict

import numpy as np
from mlir import ir

from enzyme_mlir import program
from enzyme_mlir.caching import cached_property
from enzyme_mlir.dialect.callees import callee_type
from enzyme_mlir.dialect.request_verifier import MAX_WIDTH
from enzyme_mlir.errors import Error, error_at
from enzyme_mlir.ir import types, walk
from enzyme_mlir.program.isolation import isolate
from enzyme_mlir.program.jit import Jit, is_variable
from enzyme_mlir.runtime.function import Function
from enzyme_mlir.runtime.signature import Kind, Slot

Positions = int | Sequence[int]

_REGISTER_BYTES = 64
"""The widest of any CPU. Default widths don't depend on the machine, since tapes are pickled."""


class Options(TypedDict, total=False):
    """The keywords that every operator takes."""

    wrt: Positions
    """The arguments to differentiate in. By default the first that is no output and no cache."""
    value: bool
    """Whether to return the function's value, and any lower derivative, first."""
    outputs: Positions
    """The buffer arguments to differentiate, in place of the function's results."""
    caches: Positions
    """The buffer arguments that are scratch: only their shape matters."""
    strong_zero: bool
    """Whether a zero derivative stays zero when it meets an infinity or a NaN."""


@dataclass(frozen=True, eq=False)
class Part:
    """An input or an output of the function."""

    name: str
    slot: Slot
    element: ir.Type
    argument: int | None
    """Its position, unless it is a result."""

    @property
    def static_shape(self) -> list[int]:
        return [types.DYNAMIC if n is None else n for n in self.slot.shape]

    @property
    def buffer_type(self) -> ir.Type:
        return types.memref(self.static_shape, self.element)

    @property
    def size(self) -> int | None:
        """The number of its elements, if that is static."""
        return None if None in self.slot.shape else math.prod(self.static_shape)

    @property
    def is_complex(self) -> bool:
        return self.slot.element.kind == "c"

    def __str__(self) -> str:
        return f"{self.name} ({self.slot.text})"


def widest(*parts: Part) -> Part:
    """Return the first of the parts whose numbers have the most bytes."""
    return max(parts, key=lambda part: part.slot.element.itemsize)


def full_width(*parts: Part) -> int:
    """Return how many lanes of these parts fill a register."""
    return _REGISTER_BYTES // widest(*parts).slot.element.itemsize


def width_for(count: int | None, *parts: Part) -> int:
    """Return a width for `count` directions. Up to two registers of them take one pass."""
    full = full_width(*parts)
    return max(count, 1) if count is not None and count <= 2 * full else full


class Problem:
    """A private copy of a compiled function, and the roles that the options give its parts."""

    def __init__(self, operator: str, f: Function, options: Options) -> None:
        if type(f) is not Function or not isinstance(f._compiler, Jit):
            wanted = "a function that enzyme_mlir.compile made for the target 'cpu'"
            raise Error(f"{operator} needs {wanted}, not {f!r}")
        self.name = operator.lower().replace(" ", "_")
        """That of the Python function that prepares the operator."""
        for keyword in sorted(options.keys() - Options.__annotations__.keys()):
            raise TypeError(f"{self.name}() got an unexpected keyword argument {keyword!r}")
        self.operator, self.signature, self.written = operator, f._signature, sorted(f._written)
        self._recipe = operator, f, options
        self._settings: program.Settings = f._build.settings
        self.value = self.flag("value", options.get("value", False))
        self.strong_zero = self.flag("strong_zero", options.get("strong_zero", False))
        source = program.load(f._compiler.source_text())
        with source.context:
            self.module, self.function = isolate(source.operation, f._signature.name)
            self.function.attributes["sym_visibility"] = ir.StringAttr.get("private")
            self.type = callee_type(self.function)
        self.arguments = [
            Part(f"argument {i}", slot, types.element(self.type.inputs[i]), i)
            for i, slot in enumerate(f._signature.arguments)
        ]
        results = [
            Part(f"result {i}", slot, types.element(self.type.results[i]), None)
            for i, slot in enumerate(f._signature.results)
        ]
        self.caches = self._buffers("caches", options.get("caches", ()))
        self.outputs = self._outputs(options.get("outputs"), results)
        """The results, integers included, or else the buffers that the function computes."""
        self.active = [part for part in self.outputs if types.is_differentiable(part.element)]
        self.inputs = self._inputs(options.get("wrt"))
        self.has_several_inputs = isinstance(options.get("wrt"), Sequence)
        self.parts = list(dict.fromkeys([*self.inputs, *self.outputs]))
        self._refuse_what_cannot_be_copied()

    def anew(self) -> Problem:
        """Return the same problem with a module to which nothing has been added."""
        return Problem(*self._recipe)

    @cached_property
    def compiled(self) -> program.Program:
        """The module, once everything has been added to it."""
        return program.Program(program.Build(self.module, "cpu", self._settings))

    @property
    def title(self) -> str:
        return f"the {self.operator} of @{self.signature.name}"

    def error(self, message: str) -> Error:
        return Error(f"{self.title}: {message}", self.signature.position)

    def flag(self, keyword: str, given: object) -> bool:
        if not isinstance(given, (Integral, np.bool_, NoneType)):
            raise self.error(f"{keyword} must be True or False, not {given!r}")
        return bool(given)

    def check_width(self, width: int | None) -> None:
        if width is not None and not (type(width) is int and 1 <= width <= MAX_WIDTH):
            raise self.error(f"width must be an integer from 1 to {MAX_WIDTH}, not {width!r}")

    def _listed(self, keyword: str, positions: Positions) -> list[Part]:
        listed = list(positions) if isinstance(positions, Sequence) else [positions]
        for position in listed:
            if not isinstance(position, Integral) or position not in range(len(self.arguments)):
                raise self.error(f"{keyword} has {position!r}, no argument of {self.signature}")
            if listed.count(position) > 1:
                raise self.error(f"{keyword} has argument {position} twice")
        return [self.arguments[position] for position in listed]

    def _buffers(self, keyword: str, positions: Positions) -> list[Part]:
        parts = self._listed(keyword, positions)
        for part in parts:
            if part.slot.kind is not Kind.MEMREF or part.argument not in self.written:
                raise self.error(f"{keyword} has {part}, which is no buffer that it writes")
        return parts

    def _outputs(self, positions: Positions | None, results: list[Part]) -> list[Part]:
        if positions is not None:
            parts = self._buffers("outputs", positions)
            for part in (part for part in parts if part in self.caches):
                raise self.error(f"{part} is both an output and a cache")
        elif any(types.is_differentiable(part.element) for part in results):
            parts = results
        else:
            written = (self.arguments[position] for position in self.written)
            parts = [
                x for x in written if x not in self.caches and types.is_differentiable(x.element)
            ]
            if len(parts) > 1:
                which = " and ".join(part.name for part in parts)
                raise self.error(f"it writes {which}: say which are outputs= and which caches=")
        if not any(types.is_differentiable(part.element) for part in parts):
            raise self.error(f"{self.signature} has no floating-point output")
        return parts

    def _inputs(self, positions: Positions | None) -> list[Part]:
        if positions is None:
            free = [x for x in self.arguments if x not in self.caches and x not in self.outputs]
            parts = (free or [x for x in self.arguments if x not in self.caches])[:1]
        else:
            parts = self._listed("wrt", positions)
        if not parts:
            raise self.error("there is no argument to differentiate in")
        for part in parts:
            if part in self.caches:
                raise self.error(f"{part} is both in wrt and a cache")
            if part.slot.kind is Kind.POINTER or not types.is_differentiable(part.element):
                wanted = "a floating-point number, tensor or memref"
                raise self.error(f"{part} is not {wanted}: choose another with wrt=")
        return parts

    def _refuse_what_cannot_be_copied(self) -> None:
        for op in filter(is_variable, walk.ops(self.module.body)):
            problem = f"{self.title} cannot share the variable @{walk.symbol_name(op)}"
            raise error_at(op, f"{problem} with its program: pass it as an argument")
        for part in (x for x in [*self.arguments, *self.outputs] if x.slot.vector):
            raise self.error(f"{part} holds vectors: use a tensor or a memref of numbers")
        for part, type_ in zip(self.arguments, self.type.inputs, strict=True):
            if part.argument in self.written and part.slot.kind is Kind.POINTER:
                raise self.error(f"{part} is written, and a pointer has no size to copy")
            is_copied = part.argument in self.written or part in self.inputs
            if is_copied and types.is_memref(type_) and not types.admits_row_major(type_):
                raise self.error(f"{part} must have a layout that a C-contiguous array fits")
