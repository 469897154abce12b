"""Nests give what plain Python does, at small sizes too, however their loops are rewritten."""

from dataclasses import replace
from math import sqrt
from typing import Annotated
from unittest import mock

import numpy as np
import pytest
from llvm_effort import unoptimised
from numpy.testing import assert_allclose, assert_array_equal
from pinning import vector_registers

import enzyme_mlir
from benchmarks.case import Array
from benchmarks.nests import dense, to_mlir
from benchmarks.nests.nest import Buffer, Cube, Entries, Grid, Points, RowStarts, Vector, nest
from enzyme_mlir.codegen.loops import time_tiling
from enzyme_mlir.codegen.parallel import parallelize, work
from enzyme_mlir.ir import remarks

WIDTH = 3
FUSED, CARRIED, SPLIT = "fused with its adjoint", "keeps in registers", "split at the one"
UNROLLED, TILED, JAMMED = "unrolled completely", "tiled by", "and jammed"
PARTIAL, PACKED, RAISED = "but for its lanes", "packed the lanes", "raised to a contraction"


def _anywhere(random, shape):
    return random.integers(0, max(shape[0], 1), shape)


def _in_rows(random, shape):
    return random.integers(0, max(shape[0] // 16, 1), shape)


Columns = Annotated[Array, Buffer(("16 * n",), _in_rows, is_integer=True)]
Corners = Annotated[Array, Buffer(("n", 3), _anywhere, is_integer=True)]
Taps = Annotated[Array, Buffer((3,))]


@nest(n=23)
def squared_rows(n: int, start: RowStarts, column: Columns, a: Entries, x: Vector, y: Vector):
    for i in range(n):
        total = 0
        for k in range(start[i], start[i + 1]):
            total += a[k] * x[column[k]]
        y[i] = total * total


@nest(n=23)
def assembly(n: int, node: Corners, u: Vector, f: Vector):
    for e in range(1, n):
        product = 1
        for k in range(3):
            product *= u[node[e, k]]
        for k in range(3):
            if product > 0.4:
                f[node[e, k]] += product * u[e]


@nest(n=37)
def series(n: int, c: Vector, x: Vector, y: Vector):
    for i in range(n):
        total = 0
        for k in range(1, n):
            total = 0.5 * total * x[i] + c[k]
        product = 1
        for k in range(n):
            product *= 1 - 0.01 * total * c[k]
        y[i] = product


@nest(n=23)
def last_store_wins(n: int, node: Corners, u: Vector, f: Vector):
    for e in range(n):
        f[node[e, 0]] = u[node[e, 1]] * u[e]


@nest(n=23)
def reads_its_output(n: int, node: Corners, u: Vector):
    for e in range(n):
        u[node[e, 0]] += 0.1 * u[node[e, 1]] * u[e]


@nest(n=23)
def recurrence(n: int, x: Vector, y: Vector):
    for i in range(3, n):
        y[i] = x[i] * y[i - 1] - 0.5 * y[i - 3] * x[i - 2]


@nest(n=23)
def down_columns(n: int, x: Grid, y: Grid):
    for j in range(1, n):
        for i in range(2, n):
            y[n - i - 1, j] = x[i, j] * y[n - i + 1, j] - 0.5 * y[n - i, j - 1]


@nest(n=23)
def costly_stencil(n: int, x: Grid, y: Grid):
    for i in range(1, n - 1):
        for j in range(2, n - 1):
            y[i, j] = x[i - 1, j + 1] * x[i - 1, j - 2] / (x[i + 1, j] + x[i, j - 1] * x[i, j + 1])


@nest(n=23)
def dilated_filter(n: int, x: Vector, w: Taps, y: Vector):
    for i in range(4, n):
        for k in range(3):
            y[i] += w[k] * x[i - 2 * k]


@nest(n=23)
def distances(n: int, x: Points, y: Vector):
    for i in range(n):
        for j in range(i):
            square = 0
            for d in range(3):
                square += (x[i, d] - x[j, d]) * (x[i, d] - x[j, d])
            y[j] += square * square


@nest(n=23)
def intervals(n: int, y: Grid):
    for j in range(n):
        for k in range(1, j):
            y[0, j] = 0.5 * y[0, j] + 0.1 * y[0, k] * y[k, j]


@nest(n=23)
def pivot_row(n: int, y: Grid):
    for k in range(n):
        for j in range(2, n - 1):
            y[k, j] = 0.5 * y[k, j] + 0.3 * y[k, k]


@nest(n=150)
def burgers(n: int, u: Vector, flux: Vector):
    for _step in range(5):
        for i in range(2, n - 1):
            flux[i] = u[i] * (u[i + 1] - u[i - 2])
        for i in range(2, n - 1):
            u[i] -= 0.1 * flux[i]


@nest(n=19)
def mirrored_plate(n: int, a: Grid, b: Grid):
    for _step in range(n - 2):
        for j in range(n):
            a[0, j] = a[1, j]
        for i in range(1, n - 1):
            for j in range(n):
                b[i, j] = 0.4 * (a[i - 1, j] + a[i + 1, j])
        b[n - 1, 0] = a[n - 2, 1] * b[n - 2, 2]
        for i in range(1, n):
            for j in range(n):
                a[i, j] = b[i, j] * b[i - 1, j]


@nest(n=11)
def relaxation(n: int, a: Cube):
    for _step in range(5):
        for i in range(1, n - 1):
            for j in range(1, n - 1):
                for k in range(n):
                    a[i, j, k] = 0.3 * (a[i - 1, j, k] + a[i + 1, j, k] + a[i, j + 1, k])


@nest(n=38)
def soft_triangle(n: int, x: Vector, w: Vector, y: Vector):
    for i in range(n):
        for j in range(n - i):
            y[i] += x[j] / (w[j] + x[i])


@nest(n=35)
def potential(n: int, x: Vector, y: Vector):
    for i in range(n):
        for j in range(i + 1, n):
            y[i] += x[n - j] / sqrt(1 + x[i] * x[j])


@nest(n=20)
def inner_window(n: int, x: Vector, y: Vector):
    for i in range(3, n - 5):
        for k in range(2, n - i):
            y[i - 1] = 0.5 * y[i - 1] * x[n - k]


@nest(n=9)
def scaled_product_with_bias(n: int, a: Grid, b: Grid, c: Grid, v: Vector):
    """The tangent of `scale` has lanes, and that of `v[j]` is the same for every `k`."""
    scale = 0
    for i in range(n):
        scale += v[i]
    for i in range(n):
        for k in range(n):
            for j in range(n):
                c[i, j] += scale * a[i, k] * b[k, j]
    for i in range(n):
        for k in range(n):
            for j in range(n):
                a[i, j] += c[i, k] * b[k, j] + v[j]


def run_in_python(case, n, arrays):
    """`math.sqrt` takes no complex numbers."""
    with mock.patch.dict(globals(), sqrt=np.sqrt):
        case.function(n, *arrays)
    return arrays


def check_values(derivative, case, n, mode, width, layouts):
    """Compare the primal bit for bit, and a projection of each lane with a complex step."""
    inputs, random = case.inputs(n), np.random.default_rng(n)
    reals = [k for k, x in enumerate(inputs) if x.dtype == float]
    seeds = {k: np.moveaxis(random.random((*inputs[k].shape, width)), -1, 0) for k in reals}
    shadows = {k: x.copy(layouts[k % len(layouts)]) for k, x in seeds.items()}
    primals = [x.copy() for x in inputs]
    given = {k: [x if width > 1 else x[0]] for k, x in shadows.items()}
    derivative(n, *(y for k, x in enumerate(primals) for y in [x, *given.get(k, ())]))
    for found, wanted in zip(primals, run_in_python(case, n, case.inputs(n)), strict=True):
        assert_array_equal(found, wanted)
    others = {k: random.random(inputs[k].shape) for k in reals}
    for lane in range(width):
        own = {k: x[lane] for k, x in seeds.items()}
        steps, weights = (own, others) if mode == "forward" else (others, own)
        stepped = [x + 1e-30j * steps[k] if k in reals else x for k, x in enumerate(inputs)]
        run_in_python(case, n, stepped)
        slope = sum(np.vdot(weights[k], stepped[k].imag) for k in reals) * 1e30
        assert_allclose(sum(np.vdot(others[k], shadows[k][lane]) for k in reals), slope, 1e-11)


def check(case, mode, width, has_any_layout=False):
    """Return the text of the remarks. With any layout, every other shadow has lanes outermost."""
    source = to_mlir.source(case, mode, width).replace("@primal", "private @primal", 1)
    if has_any_layout:
        source = source.replace(f"strided<[1, {width}]>", "strided<[?, ?]>")
    with unoptimised(), vector_registers(512), remarks.collecting() as made:
        derivative = enzyme_mlir.compile(source)[to_mlir.ENTRIES[mode]]
        for n in (case.n, 0, 1, 3, 4, 5, 6):
            check_values(derivative, case, n, mode, width, "CK" if has_any_layout else "K")
    return "\n".join(x.message for x in made)


def _name(parameter):
    return getattr(parameter, "name", parameter if isinstance(parameter, str) else "")


@pytest.mark.parametrize(
    ("case", "rewrites"),
    [
        (squared_rows, {FUSED}),
        (assembly, {FUSED}),
        (series, {FUSED}),
        (last_store_wins, set()),
        (reads_its_output, set()),
        (recurrence, {CARRIED}),
        (down_columns, {CARRIED}),
        (costly_stencil, set()),
        (dilated_filter, {UNROLLED, CARRIED}),
        (distances, {UNROLLED}),
        (intervals, set()),
        (pivot_row, {SPLIT}),
    ],
    ids=_name,
)
def test_gradients(case, rewrites):
    said = check(case, "reverse", 1)
    assert {x for x in (FUSED, CARRIED, UNROLLED, SPLIT) if x in said} == rewrites


@pytest.mark.parametrize(
    ("case", "mode", "rewrites"),
    [
        (burgers, "forward", [TILED, PARTIAL]),
        (mirrored_plate, "forward", [TILED, PARTIAL]),
        (relaxation, "forward", [TILED]),
        (soft_triangle, "reverse", [JAMMED, PACKED]),
        (inner_window, "forward", [PACKED]),
        (replace(dense.elimination, n=35), "forward", [RAISED]),
        (scaled_product_with_bias, "forward", [RAISED]),
        (potential, "forward", [JAMMED, PARTIAL]),
    ],
    ids=_name,
)
def test_lanes(case, mode, rewrites, monkeypatch):
    monkeypatch.setattr(time_tiling, "_CACHE_SHARE", 1e-4)
    monkeypatch.setattr(parallelize, "_MIN_VECTOR_WORK", 1)
    monkeypatch.setattr(work, "MIN_WORK", 1)
    said = check(case, mode, WIDTH, PACKED in rewrites)
    assert [x for x in rewrites if x in said] == rewrites
