"""Sparse Jacobians and Hessians: columns or rows that share no entry go in one lane."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import sparse

from enzyme_mlir.dialect.requests import Mode
from enzyme_mlir.errors import counted
from enzyme_mlir.operators.colouring import Colouring, least_colours
from enzyme_mlir.operators.compressed import CompressedMatrix
from enzyme_mlir.operators.patterns import PatternCheck
from enzyme_mlir.operators.ports import Port
from enzyme_mlir.operators.prepared import Operator, Shapes
from enzyme_mlir.operators.problem import Problem, full_width, widest, width_for
from enzyme_mlir.operators.wrapper import wrapping
from enzyme_mlir.runtime.arguments import shape_mismatch


class SparseMatrix(Operator):
    """A prepared Jacobian or Hessian that gives a CSR array over the flattened parts."""

    def __init__(
        self, problem: Problem, inner: Mode | None, mode: Mode | None, width: int | None, given: Any
    ) -> None:
        if len(problem.inputs) > 1 or len(problem.active) > 1:
            raise problem.error("sparsity needs one argument in wrt, and one output")
        self._ends = (problem.inputs if inner else problem.active)[0], problem.inputs[0]
        wider = widest(*self._ends)
        if wider.slot.element.itemsize < 4:
            raise problem.error(f"SciPy has no sparse array for the numbers of {wider}")
        pattern = self._pattern = _pattern_of(problem, given)
        self._check_sizes(problem, [part.size for part in self._ends])
        numbered = pattern.astype(np.int64)
        numbered.data = np.arange(1, pattern.nnz + 1)
        sides = {Mode.FORWARD: numbered, Mode.REVERSE: numbered.T.tocsr()}
        mode = mode or min(sides, key=lambda each: least_colours(sides[each]))
        colouring = Colouring(sides[mode], width or 2 * full_width(*self._ends))
        width = width or width_for(colouring.directions, *self._ends)
        self._seeded = self._ends[mode is Mode.FORWARD]
        self._check = PatternCheck(problem, inner, mode, colouring)
        data = Port(f"the {problem.operator}", (), wider, (pattern.nnz,))
        with wrapping(problem, inner, data) as wrapper:
            matrix = CompressedMatrix(wrapper, mode, colouring, width)
            wrapper.returned += matrix.build(self._check.limits)
        entries = f"{pattern.nnz:,} entries in {counted(colouring.count, 'colour')}"
        details = f"{entries}; {mode.name.lower()} at width {width}"
        super().__init__(problem, wrapper.interface, details)
        self._is_one_array = False

    def __call__(self, *given: Any, out: Any = None) -> Any:
        pattern, (*lower, matrix) = self._pattern, out if isinstance(out, tuple) and out else [out]
        if matrix is not None:
            self._check_out(matrix)
            out = (*lower, matrix.data) if lower else matrix.data
        found, shapes, doubted, disagreements = super().__call__(*given, out=out)
        if matrix is None:
            matrix = copy.copy(pattern)  # Much faster than the constructor, which checks it all.
            matrix.data = found[-1] if self._problem.value else found
            matrix.indices, matrix.indptr = pattern.indices.copy(), pattern.indptr.copy()
        else:
            matrix.indices[:], matrix.indptr[:] = pattern.indices, pattern.indptr
        matrix.has_canonical_format = True
        if doubted:
            seeded = self._seeded
            self._check(given, (shapes[seeded], seeded.slot.element), matrix, disagreements)
        return (*found[:-1], matrix) if self._problem.value else matrix

    def _assemble(self, shapes: Shapes, results: Iterator[Any], further: Iterator[Any]) -> Any:
        return super()._assemble(shapes, results, further), shapes, *further

    def _check_out(self, matrix: Any) -> None:
        pattern, error = self._pattern, self._problem.error
        if not isinstance(matrix, (sparse.csr_array, sparse.csr_matrix)):
            raise error(f"out must be a CSR array, not {type(matrix).__name__}")
        if matrix.shape != pattern.shape:
            raise error(f"out {shape_mismatch(pattern.shape, matrix.shape)}")
        if len(matrix.indices) != pattern.nnz:
            raise error(f"out must store {pattern.nnz} entries, not {len(matrix.indices)}")

    def _shapes(self, values: list[Any]) -> Shapes:
        shapes = super()._shapes(values)
        self._check_sizes(self._problem, [math.prod(shapes[part]) for part in self._ends])
        return shapes

    def _check_sizes(self, problem: Problem, sizes: list[int | None]) -> None:
        for part, size, wanted in zip(self._ends, sizes, self._pattern.shape, strict=True):
            if size not in (None, wanted):
                needs = f"a sparsity of shape {self._pattern.shape} needs {wanted}"
                raise problem.error(f"{part} has {size} elements, but {needs}")


def _pattern_of(problem: Problem, given: Any) -> Any:
    """Return a canonical CSR array of True: at each stored entry, or each nonzero of an array."""
    is_dense = isinstance(given, np.ndarray) and given.dtype.kind in "biufc"
    if not (sparse.issparse(given) or is_dense) or given.ndim != 2:
        wanted = "a SciPy sparse array or a NumPy array of numbers, of two dimensions"
        raise problem.error(f"sparsity must be {wanted}, not this {type(given).__name__}")
    entries = sparse.coo_array(given != 0 if is_dense else given)
    marks = np.ones(entries.nnz, bool)
    return sparse.csr_array((marks, (entries.row, entries.col)), shape=entries.shape)
