"""A prepared operator: it checks what it is given, and makes one call of compiled code."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import permutations
from typing import Any, NamedTuple

import numpy as np

from enzyme_mlir.errors import Error, counted
from enzyme_mlir.operators.ports import Port, Tree, leaves
from enzyme_mlir.operators.problem import Part, Problem
from enzyme_mlir.operators.wrapper import Interface
from enzyme_mlir.pickling import Picklable, Recipe
from enzyme_mlir.runtime import arguments
from enzyme_mlir.runtime.arguments import Array, Mismatch
from enzyme_mlir.runtime.signature import Kind, Slot

Shapes = dict[Part, tuple[int, ...]]
Layout = tuple[tuple[int, ...], np.dtype[np.generic]]


class _Plan(NamedTuple):
    """What follows from the shapes of the arrays in a call."""

    key: list[tuple[int, ...]] | None
    shapes: Shapes
    extents: list[int]
    results: list[Layout]
    """The shape and type of each result that is an array."""


class Operator(Picklable):
    """Call it with the function's arguments, then the tangents or seeds if it has any.

    `out` is an array for each result, or for each block of the highest derivative, and is
    overwritten. Nothing else that is passed is changed. Any thread may call it.
    """

    _made_by: Recipe

    def __init__(self, problem: Problem, interface: Interface, details: str = "") -> None:
        self._problem, self._interface, self._details = problem, interface, details
        program, self._constants = problem.compiled, interface.constants
        self._run = program[interface.symbol]._prepare()._run
        self._measure = program[interface.measure]._prepare() if interface.measure else None
        self._parts = problem.arguments if interface.with_arguments else []
        self._names = [*map(str, self._parts), *(port.name for port in interface.seeds)]
        self._encoders = [_argument_encoder(part.slot) for part in self._parts]
        self._encoders += map(_seed_encoder, interface.seeds)
        count = len(self._parts)
        self._arrays = [i for i, x in enumerate(self._parts) if x.slot.kind is not Kind.SCALAR]
        self._arrays += [i for i, port in enumerate(interface.seeds, count) if port.rank]
        kinds = [(i, x.slot.kind) for i, x in enumerate(self._parts) if x not in problem.caches]
        memory = [i for i, kind in kinds if kind in (Kind.MEMREF, Kind.POINTER)]
        self._kept_apart = [(i, j) for i, j in permutations(memory, 2) if i in problem.written]
        self._strided = [i for i, x in enumerate(self._parts) if x.slot.strides is not None]
        self._written_strided = [i for i in memory if i in problem.written and i in self._strided]
        self._results = interface.results
        self._tree = interface.orders[0] if len(interface.orders) == 1 else tuple(interface.orders)
        self._is_one_array = isinstance(self._tree, Port) and self._tree.rank > 0
        self._plan = _Plan(None, {}, [], [])

    def __repr__(self) -> str:
        problem = self._problem
        inputs = ", ".join(part.name for part in problem.inputs)
        has_value = len(self._interface.orders) > 1
        notes = [f"in {inputs}", self._details, "with the value" * has_value]
        described = "; ".join(filter(None, notes))
        return f"<enzyme_mlir {problem.operator} of {problem.signature} {described}>"

    def _recipe(self) -> Recipe:
        return self._made_by

    def text(self, form: str = "mlir") -> str:
        """Return the code that it runs, as "mlir", as "llvm" IR or as "asm", or its "remarks"."""
        return self._problem.compiled.text(form)

    def __call__(self, *given: Any, out: Any = None) -> Any:
        if len(given) != len(self._encoders):
            raise self._miscount(len(given))
        values: list[Any] = []
        try:
            for encode, value in zip(self._encoders, given):  # noqa: B905
                values.append(encode(value))
        except Mismatch as mismatch:
            raise self._problem.error(f"{self._names[len(values)]} {mismatch}") from None
        for i, j in self._kept_apart:
            if np.shares_memory(values[i], values[j]):
                raise self._problem.error(f"{self._names[i]} is written, and overlaps argument {j}")
        for i in self._written_strided:
            if arguments.overlaps_itself(values[i]):
                raise self._problem.error(f"{self._names[i]} is written, and overlaps itself")
        plan, key = self._plan, []
        for i in self._arrays:
            key.append(values[i].shape)
        if key != plan.key:
            plan = self._plan = self._new_plan(key, values)
        elif self._measure is not None:
            try:
                return self._apply(plan, given, values, out)
            except Error:
                # The shape of a result may depend on more than the shapes of the arguments.
                stale, plan = plan, self._new_plan(key, values)
                if plan == stale:
                    raise
                self._plan = plan
        return self._apply(plan, given, values, out)

    def _apply(self, plan: _Plan, given: Sequence[Any], values: list[Any], out: Any) -> Any:
        is_general = self._has_negative_strides(values) if self._strided else False
        if self._is_one_array and (out is None or type(out) is np.ndarray):
            array = self._target(out, plan.results[0], given, "out")
            self._run([*values, *plan.extents, array, *self._constants], is_general)
            return array
        offered, layouts = self._offered(out), iter(plan.results)
        targets: list[Array | None] = []
        for port, array in zip(self._results, offered, strict=True):
            name = f"out for {port.name}"
            if port.rank or array is not None:
                layout = next(layouts) if port.rank else ((), port.dtype)
                array = self._target(array, layout, given, name)
            for other in targets if out is not None and array is not None else ():
                if other is not None and np.shares_memory(array, other):
                    raise self._problem.error(f"{name} overlaps another out")
            targets.append(array)
        arrays = [x for x, port in zip(targets, self._results, strict=True) if port.rank]
        returned = self._run([*values, *plan.extents, *arrays, *self._constants], is_general)
        numbers = iter(returned if isinstance(returned, tuple) else [returned])
        for i, port in enumerate(self._results):
            if (box := targets[i]) is None:
                targets[i] = next(numbers)
            elif not port.rank:
                box[...] = next(numbers)
        return self._assemble(plan.shapes, iter(targets), numbers)

    def _assemble(self, shapes: Shapes, results: Iterator[Any], further: Iterator[Any]) -> Any:
        """Return what a call gives, from its results and what else the wrapper returned."""
        return _fill(self._tree, results)

    def _offered(self, out: Any) -> list[Any]:
        """Return what `out` has for each result, or None."""
        offered, count = _flattened(out), len(self._results)
        highest = len(leaves(self._interface.orders[-1]))
        if out is not None and len(offered) not in (count, highest):
            wanted = " or ".join(map(str, sorted({highest, count})))
            raise self._problem.error(f"out must have {wanted} entries, not {len(offered)}")
        return [None] * (count - len(offered)) + offered

    def _has_negative_strides(self, values: list[Any]) -> bool:
        return any(stride < 0 for i in self._strided for stride in values[i].strides)

    def _target(self, out: Any, layout: Layout, given: Sequence[Any], name: str) -> Array:
        """Return the array that a result goes to: `out`, if it is fit for that."""
        shape, dtype = layout
        if out is None:
            return np.empty(shape, dtype)
        if not isinstance(out, np.ndarray):
            raise self._problem.error(f"{name} must be a NumPy array, not {type(out).__name__}")
        if type(out) is not np.ndarray and np.ma.is_masked(out):
            raise self._problem.error(f"{name} has masked elements")
        if out.shape != shape:
            raise self._problem.error(f"{name} {arguments.shape_mismatch(shape, out.shape)}")
        if out.dtype is not dtype and out.dtype != dtype:
            raise self._problem.error(f"{name} must have dtype {dtype}, not {out.dtype}")
        if not out.flags.carray:
            raise self._problem.error(f"{name} must be writable, aligned and C-contiguous")
        for i in self._arrays:
            if np.shares_memory(out, given[i]):
                raise self._problem.error(f"{name} overlaps {self._names[i]}")
        return out

    def _new_plan(self, key: list[tuple[int, ...]], values: list[Any]) -> _Plan:
        shapes, count = self._shapes(values[: len(self._parts)]), len(self._parts)
        seeds = list(zip(self._interface.seeds, values[count:], strict=True))
        batch = next((len(x) for port, x in seeds if port.leading and x.ndim), 0)
        for port, seed in seeds:
            if port.rank and seed.shape != (wanted := port.shape(shapes, batch)):
                if port.leading and seed.ndim != port.rank:
                    wanted = (None, *wanted[1:])  # type: ignore[arg-type]
                mismatch = arguments.shape_mismatch(wanted, seed.shape)
                raise self._problem.error(f"{port.name} {mismatch}")
        extents = [
            extent
            for part in self._problem.parts
            for extent, static in zip(shapes[part], part.slot.shape, strict=True)
            if static is None
        ]
        results = [(port.shape(shapes, batch), port.dtype) for port in self._results if port.rank]
        return _Plan(key, shapes, extents, results)

    def _shapes(self, values: list[Any]) -> Shapes:
        """Return the shape of each part, for these arguments."""
        is_general = self._has_negative_strides(values)
        measured = () if self._measure is None else self._measure._run(values, is_general)
        extents = iter(measured if isinstance(measured, tuple) else [measured])
        return {
            part: tuple(next(extents) if n is None else n for n in part.slot.shape)
            if part.argument is None or part.size is not None
            else values[part.argument].shape
            for part in self._problem.parts
        }

    def _miscount(self, count: int) -> Error:
        wanted = [f"the arguments of {self._problem.signature}"] * self._interface.with_arguments
        wanted += [port.name for port in self._interface.seeds]
        takes = counted(len(self._encoders), "argument")
        return self._problem.error(f"it takes {takes}, but got {count}: {', then '.join(wanted)}")


def _argument_encoder(slot: Slot) -> Callable[[Any], Any]:
    """No argument is written, so a plain buffer may come in any form that a tensor may."""
    if slot.kind is Kind.SCALAR:
        return arguments.scalar_encoder(slot)
    is_plain = slot.kind is Kind.MEMREF and slot.strides is None
    return arguments.array_checker(replace(slot, kind=Kind.TENSOR) if is_plain else slot)


def _seed_encoder(port: Port) -> Callable[[Any], Any]:
    """Seeds may be integers too: SciPy probes a product with a vector of them."""
    dtype, slot = port.dtype, Slot(Kind.TENSOR, "", port.dtype)
    if not port.rank:
        return arguments.scalar_encoder(replace(slot, kind=Kind.SCALAR))

    def encode(value: Any) -> Array:
        if type(value) is not np.ndarray or value.dtype is not dtype:
            if isinstance(value, np.ndarray) and value.dtype.kind in "biu":
                value = arguments.unmasked(value).astype(dtype)
            value = arguments.as_array(value, slot)
        flags = value.flags
        return value if flags.c_contiguous and flags.aligned else np.array(value, order="C")

    return encode


def _flattened(out: Any) -> list[Any]:
    return [x for each in out for x in _flattened(each)] if isinstance(out, tuple) else [out]


def _fill(tree: Tree, results: Iterator[Any]) -> Any:
    return next(results) if isinstance(tree, Port) else tuple([_fill(x, results) for x in tree])
