"""What a benchmark case consists of, and when an answer to it counts as right."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Arrays = tuple[Array, ...]
Inputs = tuple[Array | int, ...]
Size = Mapping[str, int]

PROBLEMS = Path(__file__).parent / "problems"
TOLERANCES = {np.dtype(np.float64): 1e-9, np.dtype(np.float32): 1e-4}


def returning(function: Callable[..., Any], *inputs: Array | int) -> Any:
    """Call a function that returns its results."""
    return function(*inputs)


def into_buffers(count: int) -> Callable[..., Arrays]:
    """Call a function whose last arguments are zeroed buffers, shaped as its first `count`."""

    def call(function: Callable[..., Any], *inputs: Any) -> Arrays:
        buffers = tuple([np.zeros(array.shape) for array in inputs[:count]])
        function(*inputs, *buffers)
        return buffers

    return call


@dataclass(frozen=True)
class Task:
    """One function to time."""

    source: Callable[[], str]
    """Gives the MLIR, with its requests."""
    entry: str
    """The function's name, in the MLIR and in the peers' files."""
    reference: Callable[..., Any]
    """Gives the right results from the inputs, with NumPy alone."""
    call: Callable[..., Any] = returning
    """Gives the results, in new arrays, from the compiled function and the inputs."""


@dataclass(frozen=True)
class Case:
    """A primal and a derivative of it."""

    name: str
    problem: str
    """The stem of its files in `PROBLEMS`."""
    inputs: Callable[..., Inputs]
    """Gives the inputs from a size's items, and the same ones every time."""
    sizes: Mapping[str, Size]
    """Has "tiny", for the tests, "small" and "large"."""
    primal: Task
    derivative: Task

    def task(self, role: str) -> Task:
        return {"primal": self.primal, "derivative": self.derivative}[role]


def mlir_file(stem: str) -> Callable[[], str]:
    return (PROBLEMS / f"{stem}.mlir").read_text


def as_arrays(results: Any) -> Arrays:
    """Return one result or several, of any library, as a tuple of NumPy arrays."""
    return tuple(map(np.asarray, results if isinstance(results, (tuple, list)) else [results]))


class WrongAnswer(Exception):
    """Results are not those of the reference."""


def check(results: Any, expected: Sequence[Array]) -> float:
    """Return the largest relative error of an array, in the 2-norm, if it is tolerable."""
    arrays = as_arrays(results)
    shapes, wanted = [x.shape for x in arrays], [x.shape for x in expected]
    if shapes != wanted:
        raise WrongAnswer(f"the results have the shapes {shapes}, not {wanted}")
    errors = [
        np.linalg.norm(x - y) / np.linalg.norm(y) for x, y in zip(arrays, expected, strict=True)
    ]
    for position, error in enumerate(errors):
        if not error <= TOLERANCES[expected[position].dtype]:
            raise WrongAnswer(f"result {position} has a relative error of {error:.1e}")
    return float(max(errors))
