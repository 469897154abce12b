"""The gradient of a determinant that is expanded in minors, by recursion."""

import numpy as np

from benchmarks.case import Array, Case, Inputs, Task, into_buffers, mlir_file


def inputs(order: int) -> Inputs:
    return (np.random.default_rng(0).uniform(-1, 1, (order, order)),)


def gradient(a: Array) -> Array:
    return np.linalg.det(a) * np.linalg.inv(a).T


CASE = Case(
    name="det",
    problem="det",
    inputs=inputs,
    sizes={"tiny": {"order": 5}, "small": {"order": 8}, "large": {"order": 9}},
    primal=Task(mlir_file("det"), "primal", np.linalg.det),
    derivative=Task(mlir_file("det"), "gradient", gradient, into_buffers(1)),
)
