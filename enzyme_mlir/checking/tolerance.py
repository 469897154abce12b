"""How closely two computations must agree, and the error when they don't."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from mlir import ir

from enzyme_mlir.checking.point import Arrays, is_inexact, magnitude, precise
from enzyme_mlir.errors import Error
from enzyme_mlir.ir import types, walk
from enzyme_mlir.runtime.arguments import Array


class CheckFailed(Error, AssertionError):
    """Two ways to compute a value disagree."""


class Tolerance(NamedTuple):
    steps: tuple[float, ...]
    """Relative steps for a finite difference, the likeliest to be accurate first."""
    truncation: float
    """The error of a finite difference, relative to the derivative."""
    noise: float
    """The error of a finite difference, relative to the function's value."""
    rounding: float
    """The relative error between two orders of the same arithmetic."""


_COARSEST_FIRST = {
    "bf16": Tolerance((1 / 8, 1 / 4, 1 / 16), 1e-1, 6e-2, 6e-2),
    "f16": Tolerance((1 / 16, 1 / 8, 1 / 32), 2e-2, 2e-2, 1e-2),
    "f32": Tolerance((4e-3, 1e-3, 2e-2, 3e-4), 1e-3, 2e-4, 1e-4),
    "f64": Tolerance((1e-5, 1e-6, 1e-4, 1e-7, 1e-8), 1e-6, 1e-8, 1e-10),
}


def tolerance_for(module: ir.Operation, arguments: Arrays, slack: float) -> Tolerance:
    """Return the tolerance that fits the coarsest type of number in a program."""
    steps, truncation, noise, rounding = _COARSEST_FIRST[coarsest_type(module, arguments)]
    return Tolerance(steps, slack * truncation, slack * noise, slack * rounding)


def coarsest_type(module: ir.Operation, arguments: Arrays) -> str:
    used = {"f64", *(x.dtype.name.replace("float", "f") for x in arguments.values())}
    for type_ in {x.type for op in walk.nested(module) for x in [*op.operands, *op.results]}:
        number = types.element_or_self(types.element_or_self(type_))
        used.add(str(number.element_type if isinstance(number, ir.ComplexType) else number))
    return next(name for name in _COARSEST_FIRST if name in used)


def distance(got: Array, wanted: Array) -> Array:
    """Return how far apart each pair of elements is: infinitely, if either is NaN."""
    apart = np.abs(precise(got) - precise(wanted)) if is_inexact(wanted) else np.inf
    return np.where(got == wanted, 0, np.where(np.isnan(apart), np.inf, apart))


def disagreement(got: Array, wanted: Array, allowed: float, other: str) -> str | None:
    """Describe the worst element of `got` that is further than `allowed` from `wanted`."""
    if got.shape != wanted.shape:
        return f" has shape {got.shape}, but {other} {wanted.shape}"
    apart = distance(got, wanted)
    if np.all(apart <= allowed):
        return None
    worst = np.unravel_index(np.argmax(apart), apart.shape)
    where = f" at [{', '.join(map(str, worst))}]" if worst else ""
    within = f" (tolerance {allowed:.2g})" if is_inexact(wanted) else ""
    return f"{where} is {got[worst]}, but {other} {wanted[worst]}{within}"


def size(*arrays: Array) -> float:
    """Return what an error is relative to. Terms of size 1 may have cancelled in a small value."""
    return max(1.0, *map(magnitude, arrays))
