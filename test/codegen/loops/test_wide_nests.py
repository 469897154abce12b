"""Nests with lanes give what plain Python does, however their loops are rewritten."""

import math
from dataclasses import replace
from math import sqrt

import numpy as np
import pytest
from llvm_effort import unoptimised
from pinning import vector_registers

import enzyme_mlir
from benchmarks.nests import dense, to_mlir
from benchmarks.nests.nest import Cube, Grid, Vector, nest
from enzyme_mlir.codegen.loops import time_tiling
from enzyme_mlir.codegen.parallel import parallelize, work
from enzyme_mlir.ir import remarks

WIDTH = 3
TILED, JAMMED, PARTIAL = "tiled by", "and jammed", "but for its lanes"
PACKED, RAISED = "packed the lanes", "raised to a contraction"


@nest(n=150)
def burgers(n: int, u: Vector, flux: Vector):
    for _step in range(5):
        for i in range(2, n - 1):
            flux[i] = u[i] * (u[i + 1] - u[i - 2])
        for i in range(2, n - 1):
            u[i] -= 0.1 * flux[i]


@nest(n=19)
def mirrored_plate(n: int, a: Grid, b: Grid):
    for _step in range(5):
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


def run_in_python(case, arrays):
    """`math.sqrt` takes no complex numbers."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(globals(), "sqrt", np.sqrt)
        case.function(case.n, *arrays)
    return arrays


@pytest.fixture(autouse=True)
def small_sizes_count(monkeypatch):
    monkeypatch.setattr(time_tiling, "_CACHE_SHARE", 1e-4)
    monkeypatch.setattr(parallelize, "_MIN_VECTOR_WORK", 1)
    monkeypatch.setattr(work, "MIN_WORK", 1)


@pytest.mark.parametrize(
    ("case", "mode", "rewrites"),
    [
        (burgers, "forward", [TILED, PARTIAL]),
        (mirrored_plate, "forward", [TILED, PARTIAL]),
        (relaxation, "forward", [TILED]),
        (soft_triangle, "reverse", [JAMMED, PACKED]),
        (replace(dense.elimination, n=35), "forward", [RAISED]),
        (potential, "forward", [JAMMED, PARTIAL]),
    ],
    ids=lambda x: getattr(x, "name", x if isinstance(x, str) else ""),
)
def test_each_lane_matches_a_complex_step(case, mode, rewrites):
    source = to_mlir.source(case, mode, WIDTH)
    inputs, random = case.inputs(case.n), np.random.default_rng(1)
    seeds = [np.moveaxis(random.random((*x.shape, WIDTH)), -1, 0) for x in inputs]
    if PACKED in rewrites:
        source = source.replace(f"strided<[1, {WIDTH}]>", "strided<[?, ?]>")
        seeds[::2] = map(np.ascontiguousarray, seeds[::2])
    with unoptimised(), vector_registers(512), remarks.collecting() as made:
        derivative = enzyme_mlir.compile(source)[to_mlir.ENTRIES[mode]]
        primals, shadows = ([x.copy("K") for x in group] for group in (inputs, seeds))
        derivative(case.n, *(x for pair in zip(primals, shadows, strict=True) for x in pair))
    assert all(any(words in x.message for x in made) for words in rewrites)
    assert all(map(np.array_equal, primals, run_in_python(case, [x.copy() for x in inputs])))
    others = [random.random(x.shape) for x in inputs]
    for lane in range(WIDTH):
        given, got = [x[lane] for x in seeds], [x[lane] for x in shadows]
        steps, weights = (given, others) if mode == "forward" else (others, given)
        stepped = run_in_python(case, [x + 1e-30j * d for x, d in zip(inputs, steps, strict=True)])
        wanted = sum(np.vdot(w, x.imag) for w, x in zip(weights, stepped, strict=True)) * 1e30
        assert math.isclose(sum(map(np.vdot, others, got)), wanted, rel_tol=1e-11)
