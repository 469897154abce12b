"""Checks the derivatives of a user's function by running them against one another."""

from __future__ import annotations

from collections.abc import Collection
from numbers import Real
from typing import Any

import numpy as np

from enzyme_mlir import program
from enzyme_mlir.checking import subjects
from enzyme_mlir.checking.checks import Checker
from enzyme_mlir.checking.point import Point
from enzyme_mlir.checking.tolerance import CheckFailed, tolerance_for
from enzyme_mlir.codegen.signatures import signature_of
from enzyme_mlir.compiling import compiling
from enzyme_mlir.errors import Error, expect

__all__ = ["CheckFailed", "check_derivatives"]

MAX_ORDER = 4
MAX_WIDTH = 1024
"""Each lane is compared with a run of its own."""


def check_derivatives(
    source: program.Source,
    name: str,
    *args: Any,
    const: Collection[int] = (),
    width: int = 3,
    order: int = 1,
    seed: int = 0,
    slack: float = 1.0,
) -> None:
    """Raise `CheckFailed` unless the derivatives and the batch of `@name` are right at `args`.

    Integers, and the arguments at the positions in `const`, are held constant. `order=2` checks
    the forward and the reverse derivative in turn as functions. `width=1` leaves out the checks
    of lanes and of the batch. `slack` multiplies every tolerance. No array in `args` is changed.
    """
    expect("name", name, str, "a string")
    expect("const", const, Collection, "a collection of positions")
    expect("slack", slack, Real, "a number")
    ranges = [("order", order, 1, MAX_ORDER), ("width", width, 1, MAX_WIDTH)]
    for option, value, least, most in [*ranges, ("seed", seed, 0, 2**64)]:
        expect(option, value, int, "an int")
        if not least <= value <= most:
            raise Error(f"{option} is {value}; it must be from {least} to {most}")
    if not slack > 0:
        raise Error(f"slack is {slack}; it must be positive")
    loaded = program.load(source)
    with compiling(), loaded.context, loaded.operation.location:
        module, function = subjects.isolate(loaded, name)
        point = Point.given(signature_of(function), args, const)
        tolerance = tolerance_for(module.operation, point.values, slack)
        subject = subjects.add_requests(function, point.varied, point.overlaps, width, order)
    compiled = program.Program(program.Build(module, "cpu", program.Settings()))
    checker = Checker(compiled, tolerance, width, np.random.default_rng(seed))
    with np.errstate(all="ignore"):
        checker.check(subject, point)
