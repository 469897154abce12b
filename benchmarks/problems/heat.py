"""The gradient, for the initial field, of a 2-D heat stencil's distance from a target."""

import numpy as np

from benchmarks.case import Array, Case, Inputs, Task, into_buffers, mlir_file

RATE = 0.2
_INSIDE = np.s_[1:-1, 1:-1]
_NEIGHBOURS = (np.s_[:-2, 1:-1], np.s_[2:, 1:-1], np.s_[1:-1, :-2], np.s_[1:-1, 2:])


def inputs(n: int, steps: int) -> Inputs:
    rng = np.random.default_rng(0)
    return rng.random((n, n)), rng.random((n, n)), steps


def _errors(initial: Array, target: Array, steps: int) -> Array:
    u = initial.copy()
    for _ in range(steps):
        u[_INSIDE] += RATE * (sum(u[side] for side in _NEIGHBOURS) - 4 * u[_INSIDE])
    return u - target


def primal(initial: Array, target: Array, steps: int) -> float:
    return 0.5 * np.sum(_errors(initial, target, steps) ** 2)


def gradient(initial: Array, target: Array, steps: int) -> Array:
    adjoint = _errors(initial, target, steps)
    for _ in range(steps):
        flow = RATE * adjoint[_INSIDE]
        adjoint[_INSIDE] -= 4 * flow
        for side in _NEIGHBOURS:
            adjoint[side] += flow
    return adjoint


CASE = Case(
    name="heat",
    problem="heat",
    inputs=inputs,
    sizes={
        "tiny": {"n": 13, "steps": 3},
        "small": {"n": 100, "steps": 100},
        "large": {"n": 316, "steps": 100},
    },
    primal=Task(mlir_file("heat"), "primal", primal),
    derivative=Task(mlir_file("heat"), "gradient", gradient, into_buffers(1)),
)
