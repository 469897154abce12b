"""Checks a sparsity pattern: the matrix times a random vector must be the derivative along it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from enzyme_mlir.checking.tolerance import size, tolerance_for
from enzyme_mlir.dialect.requests import Mode
from enzyme_mlir.operators.prepared import Layout
from enzyme_mlir.operators.problem import Problem
from enzyme_mlir.operators.products import single_product


class PatternCheck:
    """It goes in the mode of the matrix, since a function may have rules for only that one."""

    def __init__(self, problem: Problem, inner: Mode | None, mode: Mode) -> None:
        self._problem, self._is_forward = problem.anew(), mode is Mode.FORWARD
        self._problem.value = self._problem.has_several_inputs = False
        with self._problem.module.context:
            self._tolerance = tolerance_for(self._problem.module.operation, {})
        self._product = single_product(self._problem, mode, inner)

    def __call__(self, given: Sequence[Any], matrix: Any, ends: Sequence[Layout]) -> None:
        """Raise unless `matrix` is all of the derivative. `ends` are the layouts of y and x."""
        shape, dtype = ends[self._is_forward]
        seed = np.random.default_rng(0).uniform(0.5, 1.5, shape).astype(dtype)
        wanted = np.ravel(self._product(*given, seed[()])).astype(float)
        matrix, vector = matrix if self._is_forward else matrix.T, seed.ravel().astype(float)
        with np.errstate(all="ignore"):
            scale = abs(matrix) @ vector + abs(wanted)
            allowed = self._tolerance.truncation * scale + self._tolerance.rounding * size(scale)
            # No comparison with a NaN holds, and an infinity makes `allowed` infinite too.
            wrong = np.flatnonzero(abs(matrix @ vector - wanted) > allowed)
        if wrong.size:
            line = "row" if self._is_forward else "column"
            more = f", and in {wrong.size - 1} more" * (wrong.size > 1)
            raise self._problem.error(f"sparsity lacks a nonzero entry in {line} {wrong[0]}{more}")
