"""One pass over a function, forward or in reverse, from buffers of seeds to buffers of products.

Every buffer here is row-major. Above width 1, seeds and products have a last dimension of lanes.
At width 1 the seed of a number may be a number, so that a constant one folds.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Protocol

from mlir import ir

from enzyme_mlir.autodiff import assertions
from enzyme_mlir.dialect import requests
from enzyme_mlir.dialect.requests import Activity, Derivative, Mode, Role, Signature
from enzyme_mlir.ir import buffers, build, symbols, types, walk
from enzyme_mlir.operators.problem import Part, Problem
from enzyme_mlir.operators.scope import (
    Scope,
    arguments_of,
    buffer_type,
    copy,
    new_function,
    parameter,
)
from enzyme_mlir.runtime.signature import Kind

Buffers = Sequence[ir.Value]
Slots = dict[tuple[Role, int], ir.Value]


@dataclass(frozen=True)
class Subject:
    """A function that writes none of the user's arguments. It takes the operands of a `Scope`.

    It returns its outputs or, if it is in place, overwrites one more buffer for each.
    """

    function: ir.Operation
    inputs: Sequence[Part]
    outputs: Sequence[Part]
    active: Sequence[int]
    """Which outputs are differentiated."""
    in_place: bool
    strong_zero: bool

    def ends(self, mode: Mode) -> tuple[Sequence[Part], Sequence[Part]]:
        """Return the parts that take seeds, and the parts that give products."""
        outputs = [self.outputs[i] for i in self.active]
        return (self.inputs, outputs) if mode is Mode.FORWARD else (outputs, self.inputs)

    def position(self, output: int) -> int:
        """Return where an output is among the arguments, if it is in place, or else the results."""
        first = len(walk.body(self.function).arguments) - len(self.outputs)
        return output + first * self.in_place

    def derivative(self, mode: Mode, width: int, with_values: bool) -> Derivative:
        type_, forward = walk.function_type(self.function), mode is Mode.FORWARD
        arguments = [Activity.CONST] * len(type_.inputs)
        results = [Activity.CONST if with_values else Activity.CONSTNONEED] * len(type_.results)
        for i in (_position(part) for part in self.inputs):
            is_dup = forward or types.is_memref(type_.inputs[i])
            arguments[i] = Activity.DUP if is_dup else Activity.ACTIVE
        for i in map(self.position, self.active):
            if self.in_place or forward:
                activity = Activity.DUP if with_values else Activity.DUPNONEED
            else:
                activity = Activity.ACTIVE if with_values else Activity.ACTIVENONEED
            (arguments if self.in_place else results)[i] = activity
        name = walk.symbol_name(self.function)
        return Derivative(mode, name, (*arguments,), (*results,), width, self.strong_zero)


def _position(argument: Part) -> int:
    assert argument.argument is not None
    return argument.argument


@contextmanager
def call_on_copies(
    problem: Problem, arguments: Sequence[ir.Value], targets: Buffers = ()
) -> Iterator[list[ir.Value]]:
    """Call the user's function, and give its results. `targets` stand for its output buffers."""
    operands, given = list(arguments), dict(zip(problem.outputs, targets, strict=False))
    made = []
    for position in problem.written:
        part, argument = problem.arguments[position], arguments[position]
        if part not in given:
            made.append(buffers.allocate_like(argument))
        private = given[part] if part in given else made[-1]
        if part in problem.caches:
            buffers.clear(private)
        else:
            copy(argument, private)
        operands[position] = buffers.cast(private, argument.type)
    yield list(symbols.call(problem.function, operands, list(problem.type.results)).results)
    for private in made:
        buffers.free(private)


def subject_of(problem: Problem) -> Subject:
    """Add the user's function as a subject. A buffer that it returns becomes a tensor."""
    in_place = problem.outputs[0].argument is not None
    with new_function(problem, f"{problem.signature.name}_on_copies") as function:
        scope, returned = Scope(problem, arguments_of(problem)), []
        targets = [parameter(buffer_type(part)) for part in problem.outputs if in_place]
        with call_on_copies(problem, scope.arguments, targets) as results:
            for part, result in zip(() if in_place else problem.outputs, results, strict=False):
                message = f"the shape of {part.name} changes from one run to the next"
                assertions.same_extents(scope.extents[part], build.dims(result), message)
                returned.append(buffers.read(result) if types.is_memref(result.type) else result)
        build.op("func.return", returned)
    active = [problem.outputs.index(part) for part in problem.active]
    return Subject(function, problem.inputs, problem.outputs, active, in_place, problem.strong_zero)


def derivative_of(problem: Problem, subject: Subject, mode: Mode) -> Subject:
    """Add the derivative in scalar inputs, or the gradient of a scalar output, as a subject.

    Its outputs are the value, if that is wanted, and then what `unit_sweeps` gives.
    """
    products = subject.ends(mode)[1]
    if mode is Mode.FORWARD:
        products = [part for part in products for _ in subject.inputs]
    values = subject.outputs if problem.value else ()
    with new_function(problem, f"{problem.signature.name}_{mode.name.lower()}") as function:
        scope = Scope(problem, arguments_of(problem))
        targets = [parameter(buffer_type(part)) for part in [*values, *products]]
        unit_sweeps(subject, scope, mode, targets[: len(values)], targets[len(values) :])
        build.op("func.return")
    active = range(len(values), len(targets))
    outputs = [*values, *products]
    return replace(subject, function=function, outputs=outputs, active=active, in_place=True)


def unit_sweeps(
    subject: Subject, scope: Scope, mode: Mode, values: Buffers, products: Buffers
) -> None:
    """Seed each scalar input, or the scalar output, with 1. `products` go by output, then input."""
    seeded = subject.ends(mode)[0]
    for i, part in enumerate(seeded):
        alone = replace(subject, inputs=[part]) if mode is Mode.FORWARD else subject
        one = build.constant(1, part.element)
        with scope.scratch([] if part.slot.kind is Kind.SCALAR else [part]) as boxes:
            for box in boxes:
                buffers.write(one, box)
            Request(alone, scope, mode, values)(1, boxes or [one], products[i :: len(seeded)])


class Sweep(Protocol):
    """Builds one pass. It overwrites the products, and in reverse mode may use up the seeds."""

    subject: Subject
    scope: Scope
    mode: Mode

    def __call__(self, width: int, seeds: Buffers, products: Buffers) -> None: ...


@dataclass
class Request:
    """The sweep that runs the primal too. It writes `values`, unless there are none."""

    subject: Subject
    scope: Scope
    mode: Mode
    values: Buffers

    def __call__(self, width: int, seeds: Buffers, products: Buffers) -> None:
        subject = self.subject
        derivative = subject.derivative(self.mode, width, bool(self.values))
        slots = requests.signature(derivative, walk.function_type(subject.function))
        unwanted = subject.outputs if subject.in_place and not self.values else ()
        with self.scope.scratch(unwanted) as scratch:
            primals = [
                *self.scope.operands,
                *((scratch or self.values) if subject.in_place else ()),
            ]
            attributes = requests.attributes_of(derivative, subject.function.context)
            exchange(
                slots,
                {(Role.PRIMAL, i): x for i, x in enumerate(primals)},
                {(Role.PRIMAL, i): x for i, x in enumerate(self.values)},
                shadows_of(self, width, seeds, products),
                width,
                lambda operands: build.op(
                    self.mode.value, operands, [slot.type for slot in slots.results], attributes
                ),
            )


def shadows_of(sweep: Sweep, width: int, seeds: Buffers, products: Buffers) -> tuple[Slots, Slots]:
    """Return the buffers behind the derivative's operands, and those that its results go to."""
    subject, forward = sweep.subject, sweep.mode is Mode.FORWARD
    inputs, outputs = (seeds, products) if forward else (products, seeds)
    given: Slots = {}
    taken: Slots = {}
    for part, buffer in zip(subject.inputs, inputs, strict=True):
        position = _position(part)
        if forward:
            given[Role.SHADOW, position] = buffer
        elif types.is_memref(walk.function_type(subject.function).inputs[position]):
            buffers.clear(buffer)
            given[Role.SHADOW, position] = buffer
        else:
            taken[Role.GRADIENT, position] = buffer
    for position, buffer in zip(map(subject.position, subject.active), outputs, strict=True):
        side = taken if forward and not subject.in_place else given
        side[Role.SHADOW if forward or subject.in_place else Role.SEED, position] = buffer
    if width > 1:
        given, taken = ({key: _lanes_first(x) for key, x in y.items()} for y in (given, taken))
    return given, taken


def exchange(
    slots: Signature,
    primals: Slots,
    values: Slots,
    shadows: tuple[Slots, Slots],
    width: int,
    call: Callable[[list[ir.Value]], ir.Operation],
) -> None:
    """Build a call of a derivative, with its operands from buffers and its results into them."""

    def operand(slot: requests.Slot) -> ir.Value:
        if slot.role is Role.PRIMAL:
            return primals[slot[:2]]
        buffer = shadows[0][slot[:2]]
        if not types.is_memref(buffer.type):
            return buffer
        if types.is_memref(slot.type):
            return buffers.cast(buffer, slot.type) if width == 1 else buffer
        return buffers.read(buffer) if types.is_tensor(slot.type) else buffers.load(buffer, [])

    made = call(list(map(operand, slots.operands)))
    for slot, result in zip(slots.results, made.results, strict=True):
        buffers.write(result, (values | shadows[1])[slot[:2]])


def _lanes_first(buffer: ir.Value) -> ir.Value:
    last = len(types.shape(buffer.type)) - 1
    return buffers.transpose(buffer, [last, *range(last)])
