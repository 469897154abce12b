"""The gradient of the least-squares fit of a polynomial to the sign function."""

import numpy as np

from benchmarks.case import Array, Case, Inputs, Task, into_buffers, mlir_file


def inputs(n: int, m: int) -> Inputs:
    return np.random.default_rng(0).uniform(-1, 1, m), np.linspace(-1, 1, n)


def _errors(x: Array, t: Array) -> Array:
    return np.polynomial.polynomial.polyval(t, x) - np.sign(t)


def primal(x: Array, t: Array) -> float:
    return 0.5 * np.sum(_errors(x, t) ** 2)


def gradient(x: Array, t: Array) -> Array:
    return _errors(x, t) @ np.vander(t, len(x), increasing=True)


CASE = Case(
    name="llsq",
    problem="llsq",
    inputs=inputs,
    sizes={
        "tiny": {"n": 17, "m": 11},
        "small": {"n": 1_600, "m": 128},
        "large": {"n": 16_000, "m": 128},
    },
    primal=Task(mlir_file("llsq"), "primal", primal),
    derivative=Task(mlir_file("llsq"), "gradient", gradient, into_buffers(1)),
)
