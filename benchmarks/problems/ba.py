"""The blocks of the sparse Jacobian of bundle adjustment: a batch of reverse passes of width 2."""

import numpy as np

from benchmarks.case import Array, Arrays, Case, Inputs, Task, mlir_file
from benchmarks.problems import complex_step

_CHUNK = 2_000


def inputs(observations: int) -> Inputs:
    rng = np.random.default_rng(0)
    cameras = rng.uniform(-0.4, 0.4, (49, 11))
    cameras[:, 6] += 2.0
    cameras[0, :3] = 0.0  # The first camera fixes the frame, and takes the branch without an axis.
    points = rng.uniform(-1, 1, (observations // 4, 3)) + np.array([0, 0, 5])
    order = np.arange(observations)
    indices = order % len(cameras), order % len(points)
    return cameras, points, *indices, rng.random(observations), rng.random((observations, 2))


def _reprojection(variables: Array, features: Array) -> Array:
    rotation, centre, focal, principal, k1, k2, point, weight = np.split(
        variables, [3, 6, 7, 9, 10, 11, 14], axis=-1
    )
    v = point - centre
    square = np.sum(rotation**2, axis=-1, keepdims=True)
    turns = square.real > 0
    angle = np.sqrt(np.where(turns, square, 1))
    across = np.cross(rotation, v)
    seen = v + np.where(turns, np.sin(angle) / angle, 1) * across
    seen += np.where(turns, (1 - np.cos(angle)) / angle**2, 0) * np.cross(rotation, across)
    plane = seen[..., :2] / seen[..., 2:]
    r2 = np.sum(plane**2, axis=-1, keepdims=True)
    return weight * (focal * (1 + k1 * r2 + k2 * r2**2) * plane + principal - features)


def primal(
    cameras: Array, points: Array, c: Array, p: Array, weights: Array, features: Array
) -> Arrays:
    variables = np.column_stack([cameras[c], points[p], weights])
    return _reprojection(variables, features), 1 - weights**2


def _blocks(variables: Array, features: Array) -> Array:
    return complex_step.jacobian(lambda x: _reprojection(x, features[:, None]), variables)


def jacobian(
    cameras: Array, points: Array, c: Array, p: Array, weights: Array, features: Array
) -> Arrays:
    variables = np.column_stack([cameras[c], points[p], weights])
    chunks = [np.s_[start : start + _CHUNK] for start in range(0, len(c), _CHUNK)]
    blocks = np.concatenate([_blocks(variables[chunk], features[chunk]) for chunk in chunks])
    return blocks[..., :11], blocks[..., 11:14], blocks[..., 14], -2 * weights


CASE = Case(
    name="ba",
    problem="ba",
    inputs=inputs,
    sizes={
        "tiny": {"observations": 53},
        "small": {"observations": 31_843},
        "large": {"observations": 318_430},
    },
    primal=Task(mlir_file("ba"), "primal", primal),
    derivative=Task(mlir_file("ba"), "jacobian", jacobian),
)
