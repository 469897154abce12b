"""A product of square matrices, and its gradient for both. NumPy's are those of its BLAS."""

import numpy as np

from benchmarks.case import Array, Arrays, Case, Inputs, Task, mlir_file


def inputs(n: int) -> Inputs:
    return tuple(np.random.default_rng(0).standard_normal((3, n, n)))


def primal(a: Array, b: Array, seed: Array) -> Array:
    return a @ b


def gradient(a: Array, b: Array, seed: Array) -> Arrays:
    return seed @ b.T, a.T @ seed


CASE = Case(
    name="matmul",
    problem="matmul",
    inputs=inputs,
    sizes={"tiny": {"n": 19}, "large": {"n": 512}},
    primal=Task(mlir_file("matmul"), "primal", primal),
    derivative=Task(mlir_file("matmul"), "gradient", gradient),
)
