"""One pass over a function, forward or in reverse, from buffers of seeds to buffers of products.

Every buffer here is row-major. Above width 1, seeds and products have a last dimension of lanes.
At width 1 the seed of a number may be a number, so that a constant one folds.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from mlir import ir

from enzyme_mlir.autodiff import assertions
from enzyme_mlir.dialect import requests
from enzyme_mlir.dialect.requests import Activity, Derivative, Mode, Role, Signature
from enzyme_mlir.ir import buffers, build, symbols, types, walk
from enzyme_mlir.operators.problem import Part, Problem
from enzyme_mlir.operators.scope import Scope, arguments_of, copy, new_function, parameter
from enzyme_mlir.runtime.signature import Kind

Buffers = Sequence[ir.Value]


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
        for i in map(_position, self.inputs):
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


def call_on_copies(problem: Problem, arguments: Buffers, targets: Buffers = ()) -> list[ir.Value]:
    """Call the user's function, and return its results. `targets` stand for its output buffers."""
    operands, given = list(arguments), dict(zip(problem.outputs, targets, strict=False))
    for position in problem.written:
        part, argument = problem.arguments[position], arguments[position]
        private = given[part] if part in given else buffers.allocate_like(argument)
        if part in problem.caches:
            buffers.clear(private)
        else:
            copy(argument, private)
        operands[position] = buffers.cast(private, argument.type)
    return list(symbols.call(problem.function, operands, list(problem.type.results)).results)


def subject_of(problem: Problem) -> Subject:
    """Add the user's function as a subject. A buffer that it returns becomes a tensor."""
    in_place = problem.outputs[0].argument is not None
    with new_function(problem, "on_copies") as function:
        scope, returned = Scope(problem, arguments_of(problem)), []
        targets = [parameter(part.buffer_type) for part in problem.outputs if in_place]
        results = call_on_copies(problem, scope.arguments, targets)
        for part, result in zip(() if in_place else problem.outputs, results, strict=False):
            message = f"the shape of {part.name} changes from one run to the next"
            assertions.same_extents(scope.extents[part], build.dims(result), message)
            returned.append(buffers.read(result) if types.is_memref(result.type) else result)
        build.op("func.return", returned)
    active = [problem.outputs.index(part) for part in problem.active]
    return Subject(function, problem.inputs, problem.outputs, active, in_place, problem.strong_zero)


def derivative_of(problem: Problem, subject: Subject, mode: Mode) -> Subject:
    """Add the derivative in scalar inputs, or the gradient of a scalar output, as a subject.

    Its outputs are the value, if that is wanted, and then what `Sweep.of_ones` gives.
    """
    seeded, produced = subject.ends(mode)
    values = subject.outputs if problem.value else ()
    outputs, count = [*values, *(part for part in produced for _ in seeded)], len(values)
    with new_function(problem, mode.name.lower()) as function:
        scope = Scope(problem, arguments_of(problem))
        targets = [parameter(part.buffer_type) for part in outputs]
        Sweep(subject, scope, mode, targets[:count]).of_ones(targets[count:])
        build.op("func.return")
    active = range(count, len(outputs))
    return replace(subject, function=function, outputs=outputs, active=active, in_place=True)


@dataclass(frozen=True)
class Sweep:
    """Builds a pass, which overwrites the products, and in reverse mode may use up the seeds."""

    subject: Subject
    scope: Scope
    mode: Mode
    values: Buffers
    """Where the outputs go, if they are wanted."""

    def __call__(self, width: int, seeds: Buffers, products: Buffers) -> None:
        subject, primals = self.subject, list(self.scope.operands)
        if subject.in_place:
            primals += self.values or self.scope.scratch(subject.outputs)
        derivative = subject.derivative(self.mode, width, bool(self.values))
        slots = requests.signature(derivative, walk.function_type(subject.function))
        results = [slot.type for slot in slots.results]
        ask = partial(requests.build_request, derivative, results)
        self.exchange(slots, ask, primals, width, seeds, products)

    def of_ones(self, products: Buffers) -> None:
        """Seed each scalar input, or the scalar output, with 1. `products` go by output first."""
        seeded = self.subject.ends(self.mode)[0]
        for i, part in enumerate(seeded):
            inputs = [part] if self.mode is Mode.FORWARD else self.subject.inputs
            seed = build.constant(1, part.element)
            if part.slot.kind is not Kind.SCALAR:
                buffers.write(seed, box := buffers.allocate([], part.element))
                seed = box
            alone = replace(self, subject=replace(self.subject, inputs=inputs))
            alone(1, [seed], products[i :: len(seeded)])

    def exchange(
        self,
        slots: Signature,
        call: Callable[[list[ir.Value]], ir.Operation],
        primals: Buffers,
        width: int,
        seeds: Buffers,
        products: Buffers,
    ) -> None:
        """Call a derivative, with its operands from buffers and its results into them."""
        subject, forward = self.subject, self.mode is Mode.FORWARD
        inputs, outputs = (seeds, products) if forward else (products, seeds)
        arguments = dict(zip(map(_position, subject.inputs), inputs, strict=True))
        for role, position, _ in () if forward else slots.operands:
            if role is Role.SHADOW and position in arguments:
                buffers.clear(arguments[position])
        results = dict(zip(map(subject.position, subject.active), outputs, strict=True))
        if subject.in_place:
            arguments |= results

        def lanes_first(buffer: ir.Value) -> ir.Value:
            last = len(types.shape(buffer.type)) - 1
            return buffers.transpose(buffer, [last, *range(last)]) if width > 1 else buffer

        def operand(slot: requests.Slot) -> ir.Value:
            if slot.role is Role.PRIMAL:
                return primals[slot.position]
            buffer = lanes_first((results if slot.role is Role.SEED else arguments)[slot.position])
            if types.is_memref(slot.type):
                return buffers.cast(buffer, slot.type) if width == 1 else buffer
            return buffers.fetch(buffer, [], slot.type) if types.is_memref(buffer.type) else buffer

        made = call(list(map(operand, slots.operands)))
        for (role, position, _), result in zip(slots.results, made.results, strict=True):
            if role is Role.PRIMAL:
                buffers.write(result, self.values[position])
            else:
                derivatives = arguments if role is Role.GRADIENT else results
                buffers.write(result, lanes_first(derivatives[position]))
