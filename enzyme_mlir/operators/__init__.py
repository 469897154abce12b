"""Gradients, Jacobians and Hessians of compiled functions, as prepared callables.

Each operator adds to a copy of the function one wrapper that seeds, zeroes, copies and loops, so
that a call from Python is one call of compiled code.
"""

from __future__ import annotations

from collections.abc import Callable
from copy import deepcopy
from functools import partial, wraps
from typing import Any, Literal, ParamSpec, TypeVar, Unpack

from enzyme_mlir.compiling import compiling
from enzyme_mlir.dialect.requests import Mode
from enzyme_mlir.operators import matrices, products
from enzyme_mlir.operators.prepared import Operator
from enzyme_mlir.operators.problem import Options, Problem
from enzyme_mlir.operators.products import HessianProduct, Product
from enzyme_mlir.operators.pullbacks import Pullback
from enzyme_mlir.runtime.function import Function

_Given = ParamSpec("_Given")
_Prepared = TypeVar("_Prepared", bound=Operator)


def _prepares(make: Callable[_Given, _Prepared]) -> Callable[_Given, _Prepared]:
    """Mark a function that compiles an operator, which then pickles as the call that made it."""

    @wraps(make)
    def prepare(*f: _Given.args, **options: _Given.kwargs) -> _Prepared:
        with compiling():
            operator = make(*f, **options)
        operator._made_by = partial(prepare, *f, **deepcopy(options))
        return operator

    return prepare


@_prepares
def gradient(f: Function, **options: Unpack[Options]) -> Operator:
    """Prepare the gradient of a function with one real scalar output."""
    problem = Problem("gradient", f, options)
    _need_scalar_output(problem)
    return products.unit_derivative(problem, Mode.REVERSE, order=1)


@_prepares
def derivative(f: Function, **options: Unpack[Options]) -> Operator:
    """Prepare the derivative of any output in a real scalar."""
    problem = Problem("derivative", f, options)
    _need_scalar_inputs(problem)
    return products.unit_derivative(problem, Mode.FORWARD, order=1)


@_prepares
def second_derivative(f: Function, **options: Unpack[Options]) -> Operator:
    """Prepare the second derivative of any output in a real scalar."""
    problem = Problem("second derivative", f, options)
    _need_scalar_inputs(problem)
    return products.unit_derivative(problem, Mode.FORWARD, order=2)


@_prepares
def pushforward(
    f: Function, *, batch: bool = False, width: int | None = None, **options: Unpack[Options]
) -> Operator:
    """Prepare the product of the Jacobian and a tangent for each argument in `wrt`.

    With `batch`, tangents have a leading dimension of any length, and go `width` at a time.
    """
    product = Product.of(Problem("pushforward", f, options), Mode.FORWARD, batch, width)
    return Operator(*product.prepare())


@_prepares
def pullback(
    f: Function, *, batch: bool = False, width: int | None = None, **options: Unpack[Options]
) -> Pullback:
    """Prepare the product of a seed for each output and the Jacobian.

    With `batch`, seeds have a leading dimension of any length, and go `width` at a time.
    """
    return Pullback(Problem("pullback", f, options), batch, width)


@_prepares
def hvp(
    f: Function, *, batch: bool = False, width: int | None = None, **options: Unpack[Options]
) -> HessianProduct:
    """Prepare the product of the Hessian and a tangent for each argument in `wrt`.

    With `batch`, tangents have a leading dimension of any length, and go `width` at a time.
    """
    problem = Problem("hvp", f, options)
    _need_scalar_output(problem)
    return HessianProduct(*Product.of(problem, Mode.FORWARD, batch, width).prepare(Mode.REVERSE))


@_prepares
def jacobian(
    f: Function,
    *,
    mode: Literal["forward", "reverse"] | None = None,
    width: int | None = None,
    sparsity: Any = None,
    **options: Unpack[Options],
) -> Operator:
    """Prepare the Jacobian, whose shape is that of the output and then that of the input.

    With `sparsity`, a SciPy pattern that holds every entry that can be nonzero, it is a CSR array.
    A call raises if there is a nonzero outside the pattern.
    """
    return matrices.prepare(Problem("Jacobian", f, options), 1, mode, width, sparsity)


@_prepares
def hessian(
    f: Function,
    *,
    mode: Literal["forward", "reverse"] | None = None,
    width: int | None = None,
    sparsity: Any = None,
    **options: Unpack[Options],
) -> Operator:
    """Prepare the Hessian of a real scalar output: the `jacobian` of its gradient."""
    problem = Problem("Hessian", f, options)
    _need_scalar_output(problem)
    return matrices.prepare(problem, 2, mode, width, sparsity)


def _need_scalar_output(problem: Problem) -> None:
    first, *others = problem.active
    if others or first.slot.shape or first.is_complex:
        found = " and ".join(map(str, problem.active))
        raise problem.error(f"the output must be one real scalar, not {found}")


def _need_scalar_inputs(problem: Problem) -> None:
    for part in problem.inputs:
        if part.slot.shape or part.is_complex:
            raise problem.error(f"{part} must be a real scalar: see jacobian and pushforward")
