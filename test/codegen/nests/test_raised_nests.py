"""Raised and interchanged nests keep their bits, and their gradients match a complex step."""

from typing import Annotated

import numpy as np
import pytest
from llvm_effort import unoptimised

import enzyme_mlir
from benchmarks.nests import to_mlir
from benchmarks.nests.nest import Buffer, Grid, Matrix, Vector, nest
from enzyme_mlir.codegen import nests
from enzyme_mlir.codegen.contractions import tile_plan
from enzyme_mlir.ir import remarks

Small = Annotated[np.ndarray, Buffer((5, 5))]
Flat = Annotated[np.ndarray, Buffer(("n * n",))]
Smalls = Annotated[np.ndarray, Buffer(("n", 5, 5))]


@nest(n=14)
def symmetric_product(n: int, c: Grid, a: Grid, b: Grid):
    for i in range(n):
        for j in range(n):
            total = 0
            for k in range(i):
                c[k, j] += b[i, j] * a[i, k]
                total += b[k, j] * a[i, k]
            c[i, j] = c[i, j] * 0.5 + total * total


@nest(n=15)
def lu_by_rows(n: int, a: Matrix):
    for i in range(n):
        for j in range(i):
            rest = a[i, j]
            for k in range(j):
                rest -= a[i, k] * a[k, j]
            a[i, j] = rest / a[j, j]
        for j in range(i, n):
            for k in range(i):
                a[i, j] -= a[i, k] * a[k, j]


@nest(n=13)
def back_substitution(n: int, u: Matrix, x: Grid):
    for i in range(n):
        for j in range(n):
            x[n - 1 - i, j] /= u[n - 1 - i, n - 1 - i]
        for k in range(n - 1 - i):
            for j in range(n):
                x[k, j] -= u[k, n - 1 - i] * x[n - 1 - i, j]


@nest(n=11)
def scratch_row(n: int, a: Grid, b: Matrix, row: Vector):
    for i in range(n):
        for j in range(n):
            row[j] = 0
            for k in range(n):
                row[j] += a[i, k] * b[k, j]
        for j in range(n):
            a[i, j] = row[j]


@nest(n=19)
def causal_filter(n: int, x: Vector, taps: Vector, y: Vector):
    for i in range(n):
        for k in range(i + 1):
            y[i] += taps[k] * x[i - k]


@nest(n=9)
def sum_over_two_loops(n: int, x: Grid, taps: Grid, y: Grid):
    for i in range(n - 4):
        for j in range(n - 4):
            total = 0
            for p in range(n - 5):
                for q in range(n - 5):
                    total += taps[p, q] * x[i + p, j + q]
            y[i, j] = total * total


@nest(n=11)
def stale_row(n: int, a: Matrix, b: Matrix, row: Vector):
    """Each store to the row is followed by a pass over all of it, so it is no scratch."""
    for i in range(n):
        for k in range(n):
            row[k] = 0.5
            for j in range(n):
                row[j] += a[i, k] * b[k, j]


@nest(n=19)
def spreading_filter(n: int, x: Vector, gain: Vector, taps: Vector, y: Vector):
    """Most subscripts of the adjoint are `i + k`, which must not become the index of a loop."""
    for i in range(n - 9):
        for k in range(n - 9):
            y[i] += taps[k] * x[i + k] * gain[i + k]


@nest(n=11)
def projected_columns(n: int, a: Grid, q: Vector, sums: Vector):
    for j in range(n):
        total = 0
        for k in range(n):
            total += a[k, j] * q[k]
        for k in range(n):
            a[k, j] -= total * q[k]
        sums[j] = total * total


@nest(n=3)
def small_elements(n: int, m: Small, u: Smalls, w: Smalls):
    """Sums in a scalar, in memory and downwards, along the output's rows and along their own."""
    for e in range(n):
        for i in range(5):
            for j in range(5):
                total = 0
                for k in range(5):
                    total += m[i, k] * u[e, k, j]
                w[e, i, j] = total * total
        for i in range(1, 4):
            for j in range(1, 5):
                for k in range(5):
                    u[e, i, j] -= m[4 - k, i] * w[e, 4 - k, j]
        for i in range(2):
            for j in range(4):
                for k in range(2):
                    w[e, 0, j + k] += m[i, k] * u[e, i, j]


@nest(n=9)
def scaled_product(n: int, scale: Vector, c: Grid, a: Grid):
    """The adjoint of `alpha` is one sum over the whole nest."""
    alpha = scale[0]
    for i in range(n):
        for k in range(n):
            for j in range(i + 1):
                c[i, j] += a[j, k] * alpha * a[i, k]


@nest(n=11)
def flat_triangle(n: int, c: Flat, a: Flat):
    for i in range(n):
        for k in range(n):
            for j in range(i + 1):
                c[i * n + j] += a[k * n + i] * a[k * n + n - 1 - j]


@nest(n=11)
def flat_rows_that_meet(n: int, c: Flat, a: Matrix, b: Matrix):
    """Each row runs on into the next, so the nest must run as written."""
    for i in range(n - 1):
        for k in range(n - 1):
            for j in range(1, n):
                c[i * n + 2 * j] += a[i, k] * b[k, j]


def check(case, verb="raised"):
    """Return whether that was done to some loop of the primal, and to some of the adjoint."""
    with unoptimised(), remarks.collecting() as made:
        program = enzyme_mlir.compile(to_mlir.source(case))
        for n in (1, 8, case.n):
            random, inputs = np.random.default_rng(n), case.inputs(n)
            seeds, direction = ([random.normal(size=x.shape) for x in inputs] for _ in range(2))
            wanted, alone, beside, shadows = ([x.copy() for x in y] for y in [*[inputs] * 3, seeds])
            stepped = [x + 1e-30j * d for x, d in zip(inputs, direction, strict=True)]
            case.function(n, *wanted)
            case.function(n, *stepped)
            program["primal"](n, *alone)
            program["gradient"](n, *(x for pair in zip(beside, shadows, strict=True) for x in pair))
            np.testing.assert_equal([alone, beside], [wanted, wanted])
            slope = sum(map(np.vdot, seeds, stepped)).imag * 1e30
            assert sum(map(np.vdot, shadows, direction)) == pytest.approx(slope, rel=1e-10)
    raised = ["adjoint" in x.message for x in made if x.message.startswith(verb)]
    return False in raised, True in raised


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(nests.emission, "_EDGE", 4)
    monkeypatch.setattr(nests.emission, "_ROWS", 5)
    monkeypatch.setattr(tile_plan, "_MAX_TILE_OPS", 2)


@pytest.mark.parametrize(
    "case",
    [
        symmetric_product,
        lu_by_rows,
        back_substitution,
        scratch_row,
        scaled_product,
        causal_filter,
        spreading_filter,
        sum_over_two_loops,
        flat_triangle,
        flat_rows_that_meet,
    ],
    ids=lambda x: x.name,
)
def test_a_nest_and_its_adjoint_are_raised(case):
    assert check(case) == (True, True)


def test_a_row_that_outlives_an_iteration_is_not_expanded():
    assert check(stale_row) == (False, False)


def test_an_adjoint_is_distributed_and_interchanged():
    assert check(projected_columns, "interchanged") == (False, True)


def test_small_sums_run_along_rows():
    assert check(small_elements, "summed") == (True, True)
