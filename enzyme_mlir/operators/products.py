"""The operators that multiply a derivative by seeds: those that are given, or the number 1."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from enzyme_mlir.dialect.requests import Mode
from enzyme_mlir.operators import chunks, ports, stages, sweeps
from enzyme_mlir.operators.prepared import Compiled, Operator
from enzyme_mlir.operators.problem import Problem
from enzyme_mlir.operators.sweeps import Buffers, Request, Sweep
from enzyme_mlir.operators.wrapper import Interface, Port, Tree, new_wrapper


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
class Product:
    """A product with one set of seeds, or with a batch of them at some width."""

    problem: Problem
    mode: Mode
    width: int | None
    """None without a batch."""

    @staticmethod
    def of(problem: Problem, mode: Mode, batch: bool, width: int | None) -> Product:
        stages.check_width(problem, width)
        batch = problem.flag("batch", batch)
        if width is not None and not batch:
            raise problem.error("width needs batch=True")
        chosen = width or chunks.full_width([*problem.inputs, *problem.active])
        return Product(problem, mode, chosen if batch else None)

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


def pushforward(problem: Problem, batch: bool, width: int | None) -> Operator:
    return Operator(*Product.of(problem, Mode.FORWARD, batch, width).prepare())


class HessianProduct(Operator):
    """A prepared `hvp`."""

    def __init__(self, problem: Problem, batch: bool, width: int | None) -> None:
        super().__init__(*Product.of(problem, Mode.FORWARD, batch, width).prepare(Mode.REVERSE))

    def hessp(self, x: Any, tangent: Any, *args: Any) -> Any:
        """Call it in the order of SciPy's `hessp`, which puts the tangent before further `args`."""
        return self(x, *args, tangent)
