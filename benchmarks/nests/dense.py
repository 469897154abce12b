"""Affine nests over dense arrays, of the kinds that PolyBench has."""

from math import sqrt

from benchmarks.nests.nest import Cube, Matrix, Vector, nest


@nest(n=300)
def scaled_product(n: int, out: Matrix, left: Matrix, right: Matrix) -> None:
    for row in range(n):
        for col in range(n):
            out[row, col] *= 0.5
        for k in range(n):
            for col in range(n):
                out[row, col] += 1.5 * left[row, k] * right[k, col]


@nest(n=300)
def triangular_product(n: int, lower: Matrix, out: Matrix) -> None:
    for row in range(n):
        for col in range(n):
            for k in range(row + 1, n):
                out[row, col] += lower[k, row] * out[k, col]


@nest(n=60)
def mode_product(n: int, tensor: Cube, factor: Matrix, fibre: Vector) -> None:
    for x in range(n):
        for y in range(n):
            for z in range(n):
                fibre[z] = 0
                for k in range(n):
                    fibre[z] += tensor[x, y, k] * factor[k, z]
            for z in range(n):
                tensor[x, y, z] = fibre[z]


@nest(n=300)
def elimination(n: int, lu: Matrix) -> None:
    for pivot in range(n):
        for row in range(pivot + 1, n):
            lu[row, pivot] /= lu[pivot, pivot]
            for col in range(pivot + 1, n):
                lu[row, col] -= lu[row, pivot] * lu[pivot, col]


@nest(n=1000)
def normal_equations(n: int, design: Matrix, weights: Vector, out: Vector) -> None:
    for row in range(n):
        fitted = 0
        for col in range(n):
            fitted += design[row, col] * weights[col]
        for col in range(n):
            out[col] += design[row, col] * fitted


@nest(n=64)
def diffusion(n: int, field: Cube, smooth: Cube) -> None:
    for _step in range(10):
        for x in range(1, n - 1):
            for y in range(1, n - 1):
                for z in range(1, n - 1):
                    smooth[x, y, z] = 0.4 * field[x, y, z] + 0.1 * (
                        field[x - 1, y, z]
                        + field[x + 1, y, z]
                        + field[x, y - 1, z]
                        + field[x, y + 1, z]
                        + field[x, y, z - 1]
                        + field[x, y, z + 1]
                    )
        for x in range(1, n - 1):
            for y in range(1, n - 1):
                for z in range(1, n - 1):
                    field[x, y, z] = smooth[x, y, z] * (1.5 - smooth[x, y, z])


@nest(n=2000)
def pair_forces(n: int, position: Vector, mass: Vector, force: Vector) -> None:
    for p in range(n):
        for q in range(p):
            gap = position[p] - position[q]
            square = gap * gap + 0.01
            pull = mass[p] * mass[q] * gap / (square * sqrt(square))
            force[p] -= pull
            force[q] += pull


@nest(n=4000)
def running_filter(n: int, signal: Vector, taps: Vector, out: Vector) -> None:
    for now in range(n):
        for lag in range(now + 1):
            out[now] += taps[lag] * signal[now - lag]
