"""The gradient of a two-layer perceptron's loss, for each example of a batch on its own."""

import numpy as np

from benchmarks.case import Array, Arrays, Case, Inputs, Task, mlir_file

INPUTS, HIDDEN, OUTPUTS = 64, 32, 10


def inputs(batch: int) -> Inputs:
    normal = np.random.default_rng(0).standard_normal
    first = normal((HIDDEN, INPUTS)) / np.sqrt(INPUTS), normal(HIDDEN)
    second = normal((OUTPUTS, HIDDEN)) / np.sqrt(HIDDEN), normal(OUTPUTS)
    return *first, *second, normal((batch, INPUTS)), normal((batch, OUTPUTS))


def primal(w1: Array, b1: Array, w2: Array, b2: Array, xs: Array, ys: Array) -> Array:
    return 0.5 * np.sum((np.tanh(xs @ w1.T + b1) @ w2.T + b2 - ys) ** 2, axis=1)


def gradients(w1: Array, b1: Array, w2: Array, b2: Array, xs: Array, ys: Array) -> Arrays:
    hidden = np.tanh(xs @ w1.T + b1)
    db2 = hidden @ w2.T + b2 - ys
    db1 = (db2 @ w2) * (1 - hidden**2)
    return db1[:, :, None] * xs[:, None], db1, db2[:, :, None] * hidden[:, None], db2


CASE = Case(
    name="mlp",
    problem="mlp",
    inputs=inputs,
    sizes={"tiny": {"batch": 11}, "small": {"batch": 100}, "large": {"batch": 1_000}},
    primal=Task(mlir_file("mlp"), "primal", primal),
    derivative=Task(mlir_file("mlp"), "gradients", gradients),
)
