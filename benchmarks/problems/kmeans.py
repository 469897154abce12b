"""Newton's direction for the k-means cost, by forward mode over reverse mode."""

import numpy as np

from benchmarks.case import Array, Case, Inputs, Task, into_buffers, mlir_file


def inputs(n: int, d: int, k: int) -> Inputs:
    rng = np.random.default_rng(0)
    points = rng.random((n, d))
    # Each centroid starts beside a point: one without any would make the Hessian singular.
    return points[:k] + rng.uniform(-0.01, 0.01, (k, d)), points


def _distances(centroids: Array, points: Array) -> Array:
    return np.array([np.sum((points - centroid) ** 2, axis=1) for centroid in centroids])


def primal(centroids: Array, points: Array) -> float:
    return _distances(centroids, points).min(axis=0).sum()


def direction(centroids: Array, points: Array) -> Array:
    nearest = _distances(centroids, points).argmin(axis=0)
    return centroids - [points[nearest == c].mean(axis=0) for c in range(len(centroids))]


CASE = Case(
    name="kmeans",
    problem="kmeans",
    inputs=inputs,
    sizes={
        "tiny": {"n": 211, "d": 5, "k": 3},
        "small": {"n": 1_000, "d": 16, "k": 100},
        "large": {"n": 10_000, "d": 16, "k": 100},
    },
    primal=Task(mlir_file("kmeans"), "primal", primal),
    derivative=Task(mlir_file("kmeans"), "direction", direction, into_buffers(1)),
)
