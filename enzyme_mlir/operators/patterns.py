"""Deciding whether a sparsity pattern lacks an entry, when a call has left a doubt.

The check that `compressed` builds into each call cannot tell a small entry from rounding, nor see
past a NaN. This one can: along columns that a row's pattern lacks, its derivative must be zero.
As there, a column is what is seeded.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

import ml_dtypes
import numpy as np

from enzyme_mlir.caching import cached_property
from enzyme_mlir.checking.tolerance import coarsest_type
from enzyme_mlir.compiling import compiling
from enzyme_mlir.dialect.requests import Mode
from enzyme_mlir.operators.colouring import Colouring
from enzyme_mlir.operators.prepared import Layout, Operator
from enzyme_mlir.operators.problem import Problem, full_width
from enzyme_mlir.operators.products import Product
from enzyme_mlir.runtime.arguments import Array

_PRECISIONS = {
    "f64": (np.float64, 1e-15, 1e-10),
    "f32": (np.float32, 5e-7, 1e-4),
    "f16": (np.float16, -1.0, -1.0),
    "bf16": (ml_dtypes.bfloat16, -1.0, -1.0),
}
"""The disagreement in a row that leaves no doubt: at first, and at most. Below 0, none does."""
_SCALES = (0.59, 0.73, 1.31, 1.87)
"""An entry grows with its seed, and the rounding error of terms that cancel does not."""


class PatternCheck:
    """It goes in the mode of the matrix, since a function may have rules for only that one."""

    def __init__(
        self, problem: Problem, inner: Mode | None, mode: Mode, colouring: Colouring
    ) -> None:
        self._problem, self._inner, self._mode = problem, inner, mode
        self._colouring = colouring
        self._width = full_width(*problem.inputs, *problem.active)
        with problem.module.context:
            dtype, limit, most = _PRECISIONS[coarsest_type(problem.module.operation, {})]
        numbers = ml_dtypes.finfo(dtype)
        self._agreement = max(0.01, 8 * float(numbers.eps))
        limit, most = (limit, most) if colouring.weighs else (0, 0)
        self._most: float = most
        self.limits = np.array([limit, numbers.smallest_normal, np.inf], np.float64)
        """The disagreement that leaves no doubt, the size at which a row underflows, and what a
        stray adds to a row's sum."""

    def __call__(
        self, given: Sequence[Any], seed: Layout, matrix: Any, disagreements: Array
    ) -> None:
        """Raise unless `matrix` is all of the derivative."""
        matrix = matrix if self._mode is Mode.FORWARD else matrix.T
        rows = np.flatnonzero(~(disagreements <= self.limits[0]))
        has_nan = np.isnan(abs(matrix) @ np.ones(matrix.shape[1]))
        wrong, masks = np.zeros(matrix.shape[0], bool), self._masks(rows)
        with np.errstate(all="ignore"):
            while batch := list(islice(masks, self._width)):
                wrong |= self._lacking(np.array(batch), partial(self._along, given, seed), has_nan)
        if wrong.any():
            line = "row" if self._mode is Mode.FORWARD else "column"
            more = f", and in {wrong.sum() - 1} more" * bool(wrong.sum() > 1)
            message = f"sparsity lacks a nonzero entry in {line} {wrong.argmax()}{more}"
            raise self._problem.error(message)
        if np.isfinite(matrix.data).all():
            self._allow_for_rounding(disagreements)

    def _allow_for_rounding(self, disagreements: Array) -> None:
        """Keep a function that rounds this much from being doubted on every call."""
        most = float(np.max(disagreements, initial=0, where=disagreements <= self._most))
        self.limits[0] = min(max(self.limits[0], 4 * most), self._most)
        if self._colouring.weighs and np.isinf(disagreements).any():
            self.limits[2] = 0

    def _masks(self, rows: Array) -> Iterator[Array]:
        """Yield sets of columns. Each that one of `rows` lacks is in one with none that it has."""
        pattern, colours = self._colouring.pattern, self._colouring.colours
        sizes = np.bincount(colours)
        bits = [int(size - 1).bit_length() for size in sizes]
        if len(rows) <= sum(max(2 * count, 1) for count in bits):
            for row in rows:
                mask = np.ones(len(colours), bool)
                mask[pattern.indices[pattern.indptr[row] : pattern.indptr[row + 1]]] = False
                yield mask
            return
        # A row has at most one column of a colour, and any other differs from it in some bit.
        for colour, count in enumerate(bits):
            members = colours == colour
            ranks = np.cumsum(members) - 1
            if not count:
                yield members
            for bit in range(count):
                yield from (members & (ranks >> bit & 1 == digit) for digit in (0, 1))

    def _lacking(self, masks: Array, along: Callable[[Array], Array], has_nan: Array) -> Array:
        """Return which rows depend on the columns of a mask, though the pattern says otherwise."""
        seeds = masks * self._colouring.weights
        found = along(seeds)
        is_expected = (self._colouring.pattern @ masks.T).T | (np.isnan(found) & has_nan)
        counts = (found != 0) & ~is_expected
        for scale in _SCALES:
            if counts.any():
                apart = abs(along(scale * seeds) / scale - found)
                counts &= ~np.isfinite(found) | (apart <= self._agreement * abs(found))
        return counts.any(axis=0)

    def _along(self, given: Sequence[Any], seed: Layout, seeds: Array) -> Array:
        products = self._product(*given, seeds.astype(seed[1]).reshape(len(seeds), *seed[0]))
        return products.reshape(len(seeds), math.prod(products.shape[1:])).astype(np.float64)

    @cached_property
    @compiling()
    def _product(self) -> Operator:
        problem = self._problem.anew()
        problem.value = problem.has_several_inputs = False
        problem.strong_zero = True
        return Operator(*Product(problem, self._mode, self._width).prepare(self._inner))
