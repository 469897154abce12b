"""The operators that multiply a derivative by seeds: those that are given, or the number 1."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from enzyme_mlir.dialect.requests import Mode
from enzyme_mlir.operators import chunks, ports
from enzyme_mlir.operators.ports import Port, Tree
from enzyme_mlir.operators.prepared import Operator
from enzyme_mlir.operators.problem import Problem, full_width
from enzyme_mlir.operators.sweeps import Buffers, Sweep
from enzyme_mlir.operators.wrapper import Interface, wrapping


def unit_derivative(problem: Problem, mode: Mode, order: int) -> Operator:
    """Prepare a gradient, or a first or second derivative in scalars."""
    highest = ports.derivative(problem, mode, order)
    with wrapping(problem, mode if order == 2 else None, highest) as wrapper:
        wrapper.sweep(mode).of_ones(wrapper.products)
    return Operator(problem, wrapper.interface)


@dataclass(frozen=True)
class Product:
    """A product with one set of seeds, or with a batch of them at some width."""

    problem: Problem
    mode: Mode
    width: int | None
    """None without a batch."""

    @staticmethod
    def of(problem: Problem, mode: Mode, batch: bool, width: int | None) -> Product:
        problem.check_width(width)
        batch = problem.flag("batch", batch)
        if width is not None and not batch:
            raise problem.error("width needs batch=True")
        chosen = width or full_width(*problem.inputs, *problem.active)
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

    def prepare(self, inner: Mode | None = None) -> tuple[Problem, Interface, str]:
        """Return what makes the `Operator` of the function, or of its `inner` derivative."""
        highest = self.results(by_input=Mode.REVERSE in (self.mode, inner))
        seeds = self.seeds(by_input=self.mode is Mode.FORWARD or inner is Mode.REVERSE)
        with wrapping(self.problem, inner, highest, seeds) as wrapper:
            self.run(wrapper.sweep(self.mode), wrapper.seeds, wrapper.products)
        return self.problem, wrapper.interface, self.details


class HessianProduct(Operator):
    """A prepared `hvp`."""

    def hessp(self, x: Any, tangent: Any, *args: Any) -> Any:
        """Call it in the order of SciPy's `hessp`, which puts the tangent before further `args`."""
        return self(x, *args, tangent)
