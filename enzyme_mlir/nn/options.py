"""Checks of the emitters' options. Each error names the option and shows its value."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from numbers import Integral, Real
from typing import Any

import ml_dtypes
import numpy as np

from enzyme_mlir.errors import Error

Shape = tuple[int | None, ...]
Extents = Sequence[int | None]
"""A shape as a user gives it."""

FLOATS = ("f16", "bf16", "f32", "f64")
_LIMIT = 2**62


def refusal(option: str, wanted: str, value: object) -> Error:
    return Error(f"'{option}' must be {wanted}, not {value!r}")


def function_name(name: object) -> str:
    if not isinstance(name, str) or not name or not name.isprintable():
        raise refusal("name", "a non-empty printable string", name)
    return name


def choice(option: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise refusal(option, f"one of {', '.join(map(repr, choices))}", value)
    return value


def flag(option: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise refusal(option, "True or False", value)
    return bool(value)


def integer(option: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value):
        raise refusal(option, f"an integer of at least {least}", value)
    if int(value) >= _LIMIT:
        raise refusal(option, "less than 2**62", value)
    return int(value)


def number(option: str, value: object, dtype: str) -> float:
    """Return a real number that `dtype` can hold."""
    scalar = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32}.get(dtype, float)
    largest = float(ml_dtypes.finfo(scalar).max)
    if isinstance(value, bool) or not isinstance(value, Real) or not abs(float(value)) <= largest:
        raise refusal(option, f"a number that is finite in {dtype}", value)
    return float(value)


def is_sequence(value: object) -> bool:
    return isinstance(value, tuple | list | range) or (
        isinstance(value, np.ndarray) and value.ndim > 0
    )


def shape(option: str, value: Any) -> Shape:
    if not is_sequence(value):
        raise refusal(option, "a shape", value)
    extents = tuple(
        None if x is None else integer(f"{option}[{axis}]", x, 0) for axis, x in enumerate(value)
    )
    if math.prod(x or 1 for x in extents) >= _LIMIT:
        raise refusal(option, "a shape of less than 2**62 elements", value)
    return extents


def static(option: str, extents: Shape, first: int) -> tuple[int, ...]:
    """Return the extents from the axis `first` on, which must be known and positive."""
    return tuple(integer(f"{option}[{k}]", x, 1) for k, x in enumerate(extents) if k >= first)


def per_axis(option: str, value: Any, rank: int) -> list[Any]:
    """Return an item for each spatial axis, from one for all or a sequence of them."""
    if not is_sequence(value):
        return [value] * rank
    if len(value) != rank:
        raise refusal(option, f"one value, or one for each of the {rank} spatial axes", value)
    return list(value)
