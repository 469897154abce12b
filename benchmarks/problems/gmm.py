"""The gradient of the log posterior of a Gaussian mixture."""

import numpy as np

from benchmarks.case import Array, Arrays, Case, Inputs, Task, into_buffers, mlir_file


def inputs(n: int, d: int, k: int) -> Inputs:
    rng = np.random.default_rng(0)
    normal = rng.standard_normal
    # The factors are mild, so that several components share each point.
    q, lower = normal((k, d)) / d, normal((k, d * (d - 1) // 2)) / d
    return normal(k), rng.random((k, d)), q, lower, normal((n, d))


def _factors(q: Array, lower: Array) -> Array:
    columns, rows = np.triu_indices(q.shape[1], 1)
    factors = np.exp(q)[:, None] * np.eye(q.shape[1])
    factors[:, rows, columns] = lower
    return factors


def _scores(alpha: Array, q: Array, y: Array) -> Array:
    return (alpha + q.sum(axis=1))[:, None] - 0.5 * np.sum(y**2, axis=2)


def primal(alpha: Array, mu: Array, q: Array, lower: Array, x: Array) -> float:
    factors = _factors(q, lower)
    y = (x - mu[:, None]) @ factors.swapaxes(1, 2)
    likelihood = np.logaddexp.reduce(_scores(alpha, q, y)).sum()
    return likelihood - len(x) * np.logaddexp.reduce(alpha) - 0.5 * np.sum(factors**2)


def gradient(alpha: Array, mu: Array, q: Array, lower: Array, x: Array) -> Arrays:
    factors, centred = _factors(q, lower), x - mu[:, None]
    y = centred @ factors.swapaxes(1, 2)
    scores = _scores(alpha, q, y)
    shares = np.exp(scores - np.logaddexp.reduce(scores))
    counts, pulls = shares.sum(axis=1), shares[:, :, None] * y
    dfactors = -pulls.swapaxes(1, 2) @ centred - factors
    columns, rows = np.triu_indices(q.shape[1], 1)
    return (
        counts - len(x) * np.exp(alpha - np.logaddexp.reduce(alpha)),
        (pulls @ factors).sum(axis=1),
        counts[:, None] + np.exp(q) * np.diagonal(dfactors, axis1=1, axis2=2),
        dfactors[:, rows, columns],
    )


CASE = Case(
    name="gmm",
    problem="gmm",
    inputs=inputs,
    sizes={
        "tiny": {"n": 75, "d": 5, "k": 3},
        "small": {"n": 1_000, "d": 10, "k": 25},
        "large": {"n": 1_000, "d": 32, "k": 25},
    },
    primal=Task(mlir_file("gmm"), "primal", primal),
    derivative=Task(mlir_file("gmm"), "gradient", gradient, into_buffers(4)),
)
