"""Nests that show whether tuning carries over. Do not tune for them."""

from math import sqrt
from typing import Annotated

from benchmarks.case import Array
from benchmarks.nests.nest import (
    Buffer,
    Columns,
    Entries,
    Grid,
    Matrix,
    Points,
    RowStarts,
    Vector,
    nearby,
    nest,
)

Faces = Annotated[Array, Buffer(("n", 2), nearby, is_integer=True)]
Controls = Annotated[Array, Buffer(("n", 4), nearby, is_integer=True)]
Polygon = Annotated[Array, Buffer((4,))]


@nest(n=250)
def forward_substitution(n: int, lower: Matrix, b: Grid) -> None:
    for i in range(n):
        for k in range(i):
            for j in range(n):
                b[i, j] -= lower[i, k] * b[k, j]
        for j in range(n):
            b[i, j] /= lower[i, i]


@nest(n=200)
def gram_schmidt(n: int, q: Matrix, r: Grid) -> None:
    for i in range(n):
        for j in range(i):
            r[j, i] = 0
            for k in range(n):
                r[j, i] += q[j, k] * q[i, k]
            for k in range(n):
                q[i, k] -= r[j, i] * q[j, k]
        square = 0
        for k in range(n):
            square += q[i, k] * q[i, k]
        r[i, i] = sqrt(square)
        for k in range(n):
            q[i, k] /= r[i, i]


@nest(n=150)
def viterbi(n: int, transition: Grid, emission: Grid, score: Grid) -> None:
    for t in range(1, n):
        for j in range(n):
            best = 0
            for i in range(n):
                best = max(best, score[t - 1, i] + transition[j, i])
            score[t, j] = best + emission[t, j]


@nest(n=50_000)
def sparse_relaxation(
    n: int, start: RowStarts, column: Columns, a: Entries, diagonal: Vector, b: Vector, x: Vector
) -> None:
    """Gauss-Seidel sweeps."""
    for _sweep in range(3):
        for i in range(n):
            rest = b[i]
            for k in range(start[i], start[i + 1]):
                rest -= a[k] * x[column[k]]
            x[i] = rest / (diagonal[i] + 16)


@nest(n=30_000)
def upwind_transport(n: int, cell: Faces, speed: Vector, u: Vector, change: Vector) -> None:
    """Finite volumes on an unstructured mesh."""
    for _step in range(10):
        for i in range(n):
            change[i] = 0
        for f in range(n):
            left = cell[f, 0]
            right = cell[f, 1]
            if speed[f] > 0.6:
                flux = (speed[f] - 0.6) * u[left] * u[left]
            else:
                flux = (speed[f] - 0.6) * u[right] * u[right]
            change[left] -= flux
            change[right] += flux
        for i in range(n):
            u[i] += 0.1 * change[i]


@nest(n=100_000)
def spline_evaluation(
    n: int, control: Controls, point: Points, t: Vector, curve: Points, work: Polygon
) -> None:
    """De Casteljau's algorithm on cubic segments."""
    for s in range(n):
        for axis in range(3):
            for k in range(4):
                work[k] = point[control[s, k], axis]
            for level in range(1, 4):
                for k in range(4 - level):
                    work[k] += t[s] * (work[k + 1] - work[k])
            curve[s, axis] = work[0]
