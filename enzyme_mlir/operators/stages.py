"""The steps that the preparation of every operator shares."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from enzyme_mlir.dialect.request_verifier import MAX_WIDTH
from enzyme_mlir.dialect.requests import Mode
from enzyme_mlir.operators import ports, sweeps
from enzyme_mlir.operators.prepared import Compiled
from enzyme_mlir.operators.problem import Problem
from enzyme_mlir.operators.sweeps import Buffers, Subject
from enzyme_mlir.operators.wrapper import Interface, Tree, Wrapper, add_measure, leaves
from enzyme_mlir.program import Build, Program


@contextmanager
def building(problem: Problem) -> Iterator[None]:
    """Build at the location of the user's function, which errors will then have."""
    with problem.module.context, problem.function.location:
        yield


def subject_and_lower_orders(problem: Problem, inner: Mode | None) -> tuple[Subject, list[Tree]]:
    """Return the function or its `inner` derivative, and the results that come with the value."""
    subject, lower = sweeps.subject_of(problem), [ports.value(problem)]
    if inner is not None:
        subject = sweeps.derivative_of(problem, subject, inner)
        lower.append(ports.first_derivative(problem, inner))
    return subject, lower if problem.value else []


def split_results(wrapper: Wrapper, interface: Interface) -> tuple[Buffers, Buffers]:
    """Return the buffers of the lower orders, and those of the highest."""
    count = len(wrapper.results) - len(leaves(interface.orders[-1]))
    return wrapper.results[:count], wrapper.results[count:]


def compile_problem(problem: Problem) -> Compiled:
    with building(problem):
        measure = add_measure(problem)
    return Compiled(Program(Build(problem.module, "cpu", problem.check_bounds)), measure)


def check_width(problem: Problem, width: int | None) -> None:
    if width is not None and not (type(width) is int and 1 <= width <= MAX_WIDTH):
        raise problem.error(f"width must be an integer from 1 to {MAX_WIDTH}, not {width!r}")
