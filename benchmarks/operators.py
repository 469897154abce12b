"""What the Python operators cost, beside a request by hand or the primal."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

import enzyme_mlir
from benchmarks.case import PROBLEMS, Array
from benchmarks.cells import Job, Run

CASE = "operators"
SOURCE = PROBLEMS / "operators.mlir"
_STEP_SQUARED = 0.01


class Side(NamedTuple):
    """One thing to time. Both functions take the length of the input."""

    build: Callable[[int], Run]
    reference: Callable[[int], Array]


class Row(NamedTuple):
    title: str
    length: int
    sides: Mapping[str, Side]
    """The "operator" and its "baseline"."""


def _input(n: int) -> Array:
    return np.random.default_rng(0).uniform(0, 1, n)


def _gradient(n: int) -> Run:
    gradient = enzyme_mlir.gradient(enzyme_mlir.compile(SOURCE)["squares"])
    x, g = _input(n), np.empty(n)
    return lambda: gradient(x, out=g)


def _gradient_by_hand(n: int) -> Run:
    by_hand, x, g = enzyme_mlir.compile(SOURCE)["by_hand"], _input(n), np.empty(n)
    return lambda: by_hand(x, g) or g


def _bratu(n: int) -> Run:
    bratu, y, u = enzyme_mlir.compile(SOURCE)["bratu"], np.empty(n), _input(n)
    return lambda: bratu(y, u, _STEP_SQUARED) or y


def _bratu_jacobian(n: int) -> Run:
    from scipy import sparse

    pattern = sparse.diags_array([1.0, 1.0, 1.0], offsets=[-1, 0, 1], shape=(n, n))
    jacobian = enzyme_mlir.jacobian(enzyme_mlir.compile(SOURCE)["bratu"], sparsity=pattern)
    y, u = np.zeros(n), _input(n)
    return lambda: jacobian(y, u, _STEP_SQUARED).data


def _residuals(n: int) -> Array:
    u = _input(n)
    return np.r_[u[0], np.diff(u, 2) + _STEP_SQUARED * np.exp(u[1:-1]), u[-1]]


def _entries(n: int) -> Array:
    """Return the three diagonals, row by row."""
    inner = np.ones((n - 2, 3))
    inner[:, 1] = _STEP_SQUARED * np.exp(_input(n)[1:-1]) - 2
    return np.r_[1, 0, inner.ravel(), 0, 1]


_GRADIENTS = {
    "operator": Side(_gradient, lambda n: 2 * _input(n)),
    "baseline": Side(_gradient_by_hand, lambda n: 2 * _input(n)),
}
ROWS = {
    "tiny": Row("gradient with out, beside a request by hand", 3, _GRADIENTS),
    "small": Row("gradient with out, beside a request by hand", 10_000, _GRADIENTS),
    "large": Row(
        "tridiagonal jacobian, beside its primal",
        100_000,
        {"operator": Side(_bratu_jacobian, _entries), "baseline": Side(_bratu, _residuals)},
    ),
}


def jobs(size: str) -> list[Job]:
    """Return the operator's job, and its baseline's."""
    return [Job(CASE, size, "our_operators", role) for role in ROWS[size].sides]


def expected(job: Job) -> tuple[Array]:
    row = ROWS[job.size]
    return (row.sides[job.role].reference(row.length),)
