"""Fused sweeps, elements in registers and unrolled loops, against the same loops run by Python."""

from typing import Annotated

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import enzyme_mlir
from benchmarks.case import Array
from benchmarks.nests import to_mlir
from benchmarks.nests.nest import Buffer, Entries, Grid, Points, RowStarts, Vector, nest


def _anywhere(random, shape):
    return random.integers(0, max(shape[0], 1), shape)


def _in_rows(random, shape):
    return random.integers(0, max(shape[0] // 16, 1), shape)


Columns = Annotated[Array, Buffer(("16 * n",), _in_rows, is_integer=True)]
Corners = Annotated[Array, Buffer(("n", 3), _anywhere, is_integer=True)]
Taps = Annotated[Array, Buffer((3,))]
REMARKS = FUSED, CARRIED, UNROLLED = "fused with its adjoint", "keeps in registers", "unrolled"


@nest(n=0)
def squared_rows(n: int, start: RowStarts, column: Columns, a: Entries, x: Vector, y: Vector):
    for i in range(n):
        total = 0
        for k in range(start[i], start[i + 1]):
            total += a[k] * x[column[k]]
        y[i] = total * total


@nest(n=0)
def assembly(n: int, node: Corners, u: Vector, f: Vector):
    for e in range(1, n):
        product = 1
        for k in range(3):
            product *= u[node[e, k]]
        for k in range(3):
            if product > 0.4:
                f[node[e, k]] += product * u[e]


@nest(n=0)
def last_store_wins(n: int, node: Corners, u: Vector, f: Vector):
    for e in range(n):
        f[node[e, 0]] = u[node[e, 1]] * u[e]


@nest(n=0)
def reads_its_output(n: int, node: Corners, u: Vector):
    for e in range(n):
        u[node[e, 0]] += 0.1 * u[node[e, 1]] * u[e]


@nest(n=0)
def recurrence(n: int, x: Vector, y: Vector):
    for i in range(3, n):
        y[i] = x[i] * y[i - 1] - 0.5 * y[i - 3] * x[i - 2]


@nest(n=0)
def down_columns(n: int, x: Grid, y: Grid):
    for j in range(1, n):
        for i in range(2, n):
            y[n - i - 1, j] = x[i, j] * y[n - i + 1, j] - 0.5 * y[n - i, j - 1]


@nest(n=0)
def costly_stencil(n: int, x: Grid, y: Grid):
    for i in range(1, n - 1):
        for j in range(2, n - 1):
            y[i, j] = x[i - 1, j + 1] * x[i - 1, j - 2] / (x[i + 1, j] + x[i, j - 1] * x[i, j + 1])


@nest(n=0)
def dilated_filter(n: int, x: Vector, w: Taps, y: Vector):
    for i in range(4, n):
        for k in range(3):
            y[i] += w[k] * x[i - 2 * k]


@nest(n=0)
def distances(n: int, x: Points, y: Vector):
    for i in range(n):
        for j in range(i):
            square = 0
            for d in range(3):
                square += (x[i, d] - x[j, d]) * (x[i, d] - x[j, d])
            y[j] += square * square


@nest(n=0)
def intervals(n: int, y: Grid):
    for j in range(n):
        for k in range(1, j):
            y[0, j] = 0.5 * y[0, j] + 0.1 * y[0, k] * y[k, j]


@pytest.mark.parametrize(
    ("case", "remarks"),
    [
        (squared_rows, {FUSED}),
        (assembly, {FUSED}),
        (last_store_wins, set()),
        (reads_its_output, set()),
        (recurrence, {CARRIED}),
        (down_columns, {CARRIED}),
        (costly_stencil, set()),
        (dilated_filter, {UNROLLED, CARRIED}),
        (distances, {UNROLLED}),
        (intervals, set()),
    ],
    ids=lambda x: getattr(x, "name", ""),
)
def test_values_and_gradients_at_small_sizes(case, remarks):
    program = enzyme_mlir.compile(to_mlir.source(case).replace("@primal", "private @primal", 1))
    said = program.text("remarks")
    assert {x for x in REMARKS if x in said} == remarks
    random = np.random.default_rng(0)
    for n in (0, 1, 3, 4, 5, 6, 23):
        inputs = case.inputs(n)
        reals = [k for k, x in enumerate(inputs) if x.dtype == float]
        seeds, steps = ({k: random.normal(size=inputs[k].shape) for k in reals} for _ in range(2))
        primal, shadows = [x.copy() for x in inputs], {k: x.copy() for k, x in seeds.items()}
        pairs = ([x, shadows[k]] if k in reals else [x] for k, x in enumerate(primal))
        program["gradient"](n, *(x for pair in pairs for x in pair))
        stepped = [x + 1e-30j * steps[k] if k in reals else x for k, x in enumerate(inputs)]
        case.function(n, *stepped)
        case.function(n, *inputs)
        for found, wanted in zip(primal, inputs, strict=True):
            assert_array_equal(found, wanted)
        slope = sum(np.vdot(seeds[k], stepped[k].imag) for k in reals) / 1e-30
        assert_allclose(sum(np.vdot(shadows[k], steps[k]) for k in reals), slope, rtol=1e-10)
