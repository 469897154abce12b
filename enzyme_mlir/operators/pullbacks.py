"""The pullback, which can also keep the tape of one point, by split reverse mode."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from mlir import ir

from enzyme_mlir.autodiff.requests.split import gradient_signature
from enzyme_mlir.autodiff.reverse.packing import tape_type
from enzyme_mlir.caching import cached_property
from enzyme_mlir.compiling import compiling
from enzyme_mlir.dialect.requests import Mode
from enzyme_mlir.ir import buffers, build, walk
from enzyme_mlir.operators import ports, sweeps
from enzyme_mlir.operators.prepared import Operator, Shapes
from enzyme_mlir.operators.problem import Problem
from enzyme_mlir.operators.products import Product
from enzyme_mlir.operators.scope import parameter
from enzyme_mlir.operators.sweeps import Buffers, Sweep
from enzyme_mlir.operators.wrapper import Interface, new_wrapper
from enzyme_mlir.passes.differentiate import add_halves


class Pullback(Operator):
    """A prepared `pullback`."""

    def __init__(self, problem: Problem, batch: bool, width: int | None) -> None:
        self._product = Product.of(problem, Mode.REVERSE, batch, width)
        super().__init__(*self._product.prepare())

    def at(self, *given: Any) -> KeptPullback:
        """Run the function once, and return its pullback at these arguments.

        The first use compiles the two halves of split reverse mode.
        """
        return self._keeper(*given)

    @cached_property
    @compiling()
    def _keeper(self) -> _Keeper:
        product = self._product
        keeper = _Keeper(Product(product.problem.anew(), product.mode, product.width))
        keeper._made_by = partial(_keeper_of, self._made_by)
        return keeper


def _keeper_of(made_by: Callable[[], Pullback]) -> _Keeper:
    return made_by()._keeper


class KeptPullback(Operator):
    """A pullback at one point. It takes only seeds, and does not run the function again."""

    value: Any
    """What the function gave at the point."""

    def __init__(
        self, keeper: _Keeper, value: Any, tape: Any, shapes: list[tuple[int, ...]]
    ) -> None:
        product = keeper.product
        details = "; ".join(filter(None, [product.details, f"kept in {tape.nbytes:,} bytes"]))
        super().__init__(product.problem, replace(keeper.second, constants=[tape]), details)
        self.value, self._given = value, (keeper, value, tape, shapes)
        self._kept_shapes = dict(zip(product.problem.parts, shapes, strict=True))

    def __reduce__(self) -> tuple[Any, ...]:
        """Only the code is kept by the process that restores it, and not the tape."""
        return KeptPullback, self._given

    def _shapes(self, values: list[Any]) -> Shapes:
        return self._kept_shapes


@dataclass(frozen=True)
class _GradientHalf(Sweep):
    """The sweep that reads a tape, which is its only primal operand."""

    function: ir.Operation
    tape: ir.Value

    def __call__(self, width: int, seeds: Buffers, products: Buffers) -> None:
        def call(operands: list[ir.Value]) -> ir.Operation:
            kinds = walk.function_type(self.function).inputs
            return build.call(self.function, list(map(buffers.cast, operands, kinds)))

        derivative = self.subject.derivative(self.mode, width, with_values=True)
        slots = gradient_signature(derivative, walk.function_type(self.subject.function), ())
        self.exchange(slots, call, [self.tape], width, seeds, products)


class _Keeper(Operator):
    """Runs the primal half, and gives a `KeptPullback`."""

    def __init__(self, product: Product) -> None:
        problem, self.product = product.problem, product
        first = Interface([ports.value(problem)])
        seeds = product.seeds(by_input=False)
        self.second = Interface([product.results(by_input=True)], seeds, with_arguments=False)
        subject = sweeps.subject_of(problem)
        derivative = subject.derivative(Mode.REVERSE, product.width or 1, with_values=True)
        names = {half: f"{problem.signature.name}_{half}" for half in ("primal", "gradient")}
        halves = add_halves(problem.module.operation, derivative, names, product.width != 1)
        with new_wrapper(problem, subject, first, "keep") as wrapper:
            targets = wrapper.results if subject.in_place else []
            *results, tape = build.call(halves[0], [*wrapper.scope.operands, *targets]).results
            for result, buffer in zip(results, wrapper.results, strict=False):
                buffers.write(result, buffer)
            wrapper.returned.append(tape)
        with new_wrapper(problem, subject, self.second, "kept_pullback") as wrapper:
            given = parameter(tape_type())
            sweep = _GradientHalf(subject, wrapper.scope, Mode.REVERSE, (), halves[1], given)
            product.run(sweep, wrapper.seeds, wrapper.results)
        problem.compiled[self.second.symbol]._prepare()
        super().__init__(problem, first)
        self._is_one_array = False

    def _assemble(self, shapes: Shapes, results: Iterator[Any], further: Iterator[Any]) -> Any:
        value = super()._assemble(shapes, results, further)
        return KeptPullback(self, value, next(further), [shapes[x] for x in self._problem.parts])
