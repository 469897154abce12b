"""Nests from other fields, which may be studied while the compiler is tuned."""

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

Triangles = Annotated[Array, Buffer(("n", 3), nearby, is_integer=True)]
Gradients = Annotated[Array, Buffer(("n", 3, 2))]
Neighbours = Annotated[Array, Buffer(("n", 8), nearby, is_integer=True)]


@nest(n=400)
def cholesky(n: int, a: Matrix) -> None:
    for i in range(n):
        for j in range(i):
            for k in range(j):
                a[i, j] -= a[i, k] * a[j, k]
            a[i, j] /= a[j, j]
        for k in range(i):
            a[i, i] -= a[i, k] * a[i, k]
        a[i, i] = sqrt(a[i, i])


@nest(n=50_000)
def sparse_product(
    n: int, start: RowStarts, column: Columns, a: Entries, x: Vector, y: Vector
) -> None:
    for i in range(n):
        total = 0
        for k in range(start[i], start[i + 1]):
            total += a[k] * x[column[k]]
        y[i] = total


@nest(n=100_000)
def element_assembly(
    n: int, node: Triangles, basis: Gradients, area: Vector, u: Vector, residual: Vector
) -> None:
    """The residual of the minimal surface equation on linear triangles."""
    for e in range(n):
        ux = 0
        uy = 0
        for k in range(3):
            ux += basis[e, k, 0] * u[node[e, k]]
            uy += basis[e, k, 1] * u[node[e, k]]
        weight = area[e] / sqrt(1 + ux * ux + uy * uy)
        for k in range(3):
            residual[node[e, k]] += weight * (basis[e, k, 0] * ux + basis[e, k, 1] * uy)


@nest(n=30_000)
def neighbour_forces(n: int, neighbour: Neighbours, x: Points, force: Points) -> None:
    """A softened Lennard-Jones force, whose cut-off leaves out about one pair in ten."""
    for i in range(n):
        for k in range(8):
            j = neighbour[i, k]
            dx = x[i, 0] - x[j, 0]
            dy = x[i, 1] - x[j, 1]
            dz = x[i, 2] - x[j, 2]
            square = dx * dx + dy * dy + dz * dz
            if square < 0.25:
                inverse = 1 / (square + 0.9)
                sixth = inverse * inverse * inverse
                push = sixth * (sixth - 0.5) * inverse
                force[i, 0] += push * dx
                force[i, 1] += push * dy
                force[i, 2] += push * dz
                force[j, 0] -= push * dx
                force[j, 1] -= push * dy
                force[j, 2] -= push * dz


@nest(n=800)
def time_warping(n: int, x: Vector, y: Vector, cost: Grid) -> None:
    for i in range(1, n):
        for j in range(1, n):
            gap = x[i] - y[j]
            cost[i, j] = gap * gap + min(cost[i - 1, j - 1], min(cost[i - 1, j], cost[i, j - 1]))


@nest(n=600)
def spline_fit(n: int, h: Vector, y: Grid, moment: Grid, upper: Vector) -> None:
    """The second derivatives of n natural cubic splines, each by a tridiagonal solve."""
    for c in range(n):
        upper[0] = 0
        moment[c, 0] = 0
        moment[c, n - 1] = 0
        for i in range(1, n - 1):
            bend = (y[c, i + 1] - y[c, i]) / h[i] - (y[c, i] - y[c, i - 1]) / h[i - 1]
            pivot = 2 * (h[i - 1] + h[i]) - h[i - 1] * upper[i - 1]
            upper[i] = h[i] / pivot
            moment[c, i] = (6 * bend - h[i - 1] * moment[c, i - 1]) / pivot
        for i in range(2, n):
            moment[c, n - i] -= upper[n - i] * moment[c, n - i + 1]
