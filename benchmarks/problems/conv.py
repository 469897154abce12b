"""The gradient of a convolution layer's squared outputs, for its images and its filters."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks.case import Array, Arrays, Case, Inputs, Task, into_buffers, mlir_file
from enzyme_mlir import nn

IMAGE, FILTERS = (16, 32, 32), (32, 16, 3, 3)


def source() -> str:
    layer = nn.conv("layer", (None, *IMAGE), FILTERS, dtype="f64", padding=1, flipped=True)
    return layer.text + mlir_file("conv")()


def inputs(batch: int) -> Inputs:
    normal = np.random.default_rng(0).standard_normal
    return normal((batch, *IMAGE)), normal(FILTERS) / 12


def _windows(images: Array) -> Array:
    return sliding_window_view(np.pad(images, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3))


def _layer(x: Array, w: Array) -> Array:
    return np.einsum("nchwij,ocij->nohw", _windows(x), w, optimize=True)


def primal(x: Array, w: Array) -> float:
    return 0.5 * np.sum(_layer(x, w) ** 2)


def gradient(x: Array, w: Array) -> Arrays:
    y = _layer(x, w)
    dx = _layer(y, w[:, :, ::-1, ::-1].swapaxes(0, 1))
    return dx, np.einsum("nchwij,nohw->ocij", _windows(x), y, optimize=True)


CASE = Case(
    name="conv",
    problem="conv",
    inputs=inputs,
    sizes={"tiny": {"batch": 1}, "small": {"batch": 3}, "large": {"batch": 32}},
    primal=Task(source, "primal", primal),
    derivative=Task(source, "gradient", gradient, into_buffers(2)),
)
