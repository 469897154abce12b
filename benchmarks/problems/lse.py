"""The gradient of log-sum-exp, built from primitives."""

import numpy as np

from benchmarks.case import Array, Case, Inputs, Task, mlir_file


def inputs(n: int) -> Inputs:
    return (np.random.default_rng(0).random(n),)


def primal(x: Array) -> float:
    return np.log(np.exp(x).sum())


def gradient(x: Array) -> Array:
    return np.exp(x - primal(x))


CASE = Case(
    name="lse",
    problem="lse",
    inputs=inputs,
    sizes={"tiny": {"n": 37}, "small": {"n": 128_000}, "large": {"n": 1_280_000}},
    primal=Task(mlir_file("lse"), "primal", primal),
    derivative=Task(mlir_file("lse"), "gradient", gradient),
)
