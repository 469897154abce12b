"""The operators that multiply a derivative by seeds: those that are given, or the number 1."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from mlir import ir

from enzyme_mlir.dialect.requests import Mode, Role
from enzyme_mlir.ir import buffers, build, walk
from enzyme_mlir.operators import chunks, ports, stages, sweeps
from enzyme_mlir.operators.prepared import Compiled, Operator, Shapes
from enzyme_mlir.operators.problem import Problem
from enzyme_mlir.operators.scope import Scope, parameter
from enzyme_mlir.operators.sweeps import Buffers, Request, Subject, Sweep
from enzyme_mlir.operators.wrapper import Interface, Port, Tree, new_wrapper
from enzyme_mlir.transforms.requests.expander import add_halves
from enzyme_mlir.transforms.requests.split import gradient_signature
from enzyme_mlir.transforms.reverse.packing import tape_type


def unit_derivative(problem: Problem, mode: Mode, order: int) -> Operator:
    """Prepare a gradient, or a first or second derivative in scalars."""
    highest = ports.first_derivative(problem, mode)
    if order == 2:
        second = ports.shaped_like("second derivative")
        highest = ports.by_output(
            problem,
            lambda y: ports.by_input(
                problem, lambda _: ports.by_input(problem, lambda _: second(y))
            ),
        )
    with stages.building(problem):
        subject, lower = stages.subject_and_lower_orders(problem, mode if order == 2 else None)
        interface = Interface([*lower, highest])
        with new_wrapper(problem, interface, problem.operator.replace(" ", "_")) as wrapper:
            results = stages.split_results(wrapper, interface)
            sweeps.unit_sweeps(subject, wrapper.scope, mode, *results)
    return Operator(problem, interface, stages.compile_problem(problem))


@dataclass(frozen=True)
class _Product:
    """A product with one set of seeds, or with a batch of them at some width."""

    problem: Problem
    mode: Mode
    width: int | None
    """None without a batch."""

    @staticmethod
    def of(problem: Problem, mode: Mode, batch: bool, width: int | None) -> _Product:
        stages.check_width(problem, width)
        if width is not None and not batch:
            raise problem.error("width needs batch=True")
        chosen = width or chunks.full_width([*problem.inputs, *problem.active])
        return _Product(problem, mode, chosen if batch else None)

    @property
    def details(self) -> str:
        return "" if self.width is None else f"batches at width {self.width}"

    def seeds(self, by_input: bool) -> list[Port]:
        port = ports.shaped_like("tangent" if by_input else "seed", self.width is not None)
        return list(map(port, self.problem.inputs if by_input else self.problem.active))

    def results(self, by_input: bool) -> Tree:
        port = ports.shaped_like(self.problem.operator, self.width is not None)
        return (ports.by_input if by_input else ports.by_output)(self.problem, port)

    def run(self, sweep: Sweep, seeds: Buffers, products: Buffers) -> None:
        if self.width is None:
            chunks.one_product(sweep, seeds, products)
        else:
            chunks.many_products(sweep, self.width, seeds, products)

    def prepare(self, inner: Mode | None = None) -> tuple[Problem, Interface, Compiled, str]:
        """Return what makes the `Operator` of the function, or of its `inner` derivative."""
        problem = self.problem
        with stages.building(problem):
            subject, lower = stages.subject_and_lower_orders(problem, inner)
            highest = self.results(by_input=Mode.REVERSE in (self.mode, inner))
            seeds = self.seeds(by_input=self.mode is Mode.FORWARD or inner is Mode.REVERSE)
            interface = Interface([*lower, highest], seeds)
            with new_wrapper(problem, interface, problem.operator) as wrapper:
                values, products = stages.split_results(wrapper, interface)
                sweep = Request(subject, wrapper.scope, self.mode, values)
                self.run(sweep, wrapper.seeds, products)
        return problem, interface, stages.compile_problem(problem), self.details


def single_product(problem: Problem, mode: Mode, inner: Mode | None) -> Operator:
    """Prepare the product of one seed and the Jacobian of the function, or of its gradient."""
    return Operator(*_Product(problem, mode, None).prepare(inner))


def pushforward(problem: Problem, batch: bool, width: int | None) -> Operator:
    return Operator(*_Product.of(problem, Mode.FORWARD, batch, width).prepare())


class HessianProduct(Operator):
    """A prepared `hvp`."""

    def __init__(self, problem: Problem, batch: bool, width: int | None) -> None:
        super().__init__(*_Product.of(problem, Mode.FORWARD, batch, width).prepare(Mode.REVERSE))

    def hessp(self, x: Any, tangent: Any, *args: Any) -> Any:
        """Call it in the order of SciPy's `hessp`, which puts the tangent before further `args`."""
        return self(x, *args, tangent)


class Pullback(Operator):
    """A prepared `pullback`."""

    def __init__(self, problem: Problem, batch: bool, width: int | None) -> None:
        self._product = _Product.of(problem, Mode.REVERSE, batch, width)
        super().__init__(*self._product.prepare())
        self._lock = threading.Lock()
        self._keeper: _Keeper | None = None

    def at(self, *given: Any) -> KeptPullback:
        """Run the function once, and return its pullback at these arguments.

        The first use compiles the two halves of split reverse mode.
        """
        with self._lock:
            if self._keeper is None:
                product = self._product
                self._keeper = _Keeper(
                    _Product(product.problem.anew(), product.mode, product.width)
                )
        return self._keeper(*given)


class KeptPullback(Operator):
    """A pullback at one point. It takes only seeds, and does not run the function again."""

    value: Any
    """What the function gave at the point."""

    def __init__(self, keeper: _Keeper, value: Any, tape: Any, shapes: Shapes) -> None:
        product = keeper.product
        details = "; ".join(filter(None, [product.details, f"kept in {tape.nbytes:,} bytes"]))
        super().__init__(product.problem, keeper.second, keeper.compiled, details, [tape])
        self.value, self._kept_shapes = value, shapes

    def _shapes(self, values: list[Any]) -> Shapes:
        return self._kept_shapes


@dataclass
class _GradientHalf:
    """The sweep that reads a tape."""

    subject: Subject
    scope: Scope
    function: ir.Operation
    tape: ir.Value
    mode: Mode = Mode.REVERSE

    def __call__(self, width: int, seeds: Buffers, products: Buffers) -> None:
        derivative = self.subject.derivative(self.mode, width, with_values=True)
        slots = gradient_signature(derivative, walk.function_type(self.subject.function), ())
        kinds = walk.function_type(self.function).inputs
        sweeps.exchange(
            slots,
            {(Role.PRIMAL, slots.operands[0].position): self.tape},
            {},
            sweeps.shadows_of(self, width, seeds, products),
            width,
            lambda operands: build.call(self.function, list(map(buffers.cast, operands, kinds))),
        )


class _Keeper(Operator):
    """Runs the primal half, and gives a `KeptPullback`."""

    def __init__(self, product: _Product) -> None:
        problem, self.product = product.problem, product
        first = Interface([ports.value(problem)])
        seeds = product.seeds(by_input=False)
        self.second = Interface([product.results(by_input=True)], seeds, False)
        with stages.building(problem):
            subject = sweeps.subject_of(problem)
            derivative = subject.derivative(Mode.REVERSE, product.width or 1, with_values=True)
            names = {half: f"{problem.signature.name}_{half}" for half in ("primal", "gradient")}
            halves = add_halves(problem.module.operation, derivative, names, product.width != 1)
            with new_wrapper(problem, first, "keep") as wrapper:
                targets = wrapper.results if subject.in_place else []
                *results, tape = build.call(halves[0], [*wrapper.scope.operands, *targets]).results
                for result, buffer in zip(results, wrapper.results, strict=False):
                    buffers.write(result, buffer)
                wrapper.returned.append(tape)
            with new_wrapper(problem, self.second, "kept_pullback") as wrapper:
                sweep = _GradientHalf(subject, wrapper.scope, halves[1], parameter(tape_type()))
                product.run(sweep, wrapper.seeds, wrapper.results)
        self.compiled = stages.compile_problem(problem)
        self.compiled.program[self.second.symbol]._prepare()
        super().__init__(problem, first, self.compiled)
        self._is_one_array = False

    def _assemble(self, shapes: Shapes, results: Iterator[Any], further: Iterator[Any]) -> Any:
        value = super()._assemble(shapes, results, further)
        return KeptPullback(self, value, next(further), shapes)
