"""Sparse Jacobians and Hessians: columns or rows that share no entry go in one lane."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import rustworkx
from scipy import sparse

from enzyme_mlir.dialect.requests import Mode
from enzyme_mlir.errors import Error
from enzyme_mlir.operators import chunks, stages
from enzyme_mlir.operators.patterns import PatternCheck
from enzyme_mlir.operators.prepared import Operator, Shapes
from enzyme_mlir.operators.problem import Problem
from enzyme_mlir.operators.sweeps import Request
from enzyme_mlir.operators.wrapper import Interface, Port, new_wrapper
from enzyme_mlir.runtime.arguments import Array, shape_mismatch


class Colouring(NamedTuple):
    """The tables by which compiled code seeds each chunk of colours, and picks out its entries."""

    colours: Array
    """That of each seeded element."""
    bounds: Array
    """Where the entries of each chunk start in the two tables below, and where the last end."""
    sources: Array
    """The place of each entry among the products of its chunk."""
    targets: Array
    """Its place in the CSR array."""


def _least_colours(pattern: Any) -> int:
    """The columns that meet in one row need a colour each."""
    return int(np.diff(pattern.indptr).max(initial=0))


def _colour_columns(pattern: Any) -> Array:
    count = pattern.shape[1]
    if 2 * _least_colours(pattern) > count + 16:
        # Little could be saved, and the graph would be nearly complete.
        return np.arange(count)
    meeting = sparse.triu(pattern.T @ pattern, k=1, format="coo")
    graph: rustworkx.PyGraph[None, None] = rustworkx.PyGraph()
    graph.add_nodes_from([None] * count)
    graph.add_edges_from_no_data(list(zip(meeting.row.tolist(), meeting.col.tolist(), strict=True)))
    found = rustworkx.graph_greedy_color(graph, strategy=rustworkx.ColoringStrategy.Saturation)
    return np.array([found[column] for column in range(count)], np.int64)


def _tables(pattern: Any, mode: Mode, colours: Array, count: int, width: int) -> Colouring:
    rows, columns = (x.astype(np.int64) for x in pattern.nonzero())
    seeded, other = (columns, rows) if mode is Mode.FORWARD else (rows, columns)
    chunk, lane = np.divmod(colours[seeded], width)
    order = np.argsort(chunk, kind="stable")
    bounds = np.searchsorted(chunk[order], np.arange(max(math.ceil(count / width), 1) + 1))
    tables = colours, bounds, (other * width + lane)[order], order
    return Colouring(*(x.astype(np.min_scalar_type(x.max(initial=0))) for x in tables))


class SparseMatrix(Operator):
    """A prepared Jacobian or Hessian that gives a CSR array over the flattened parts."""

    def __init__(
        self, problem: Problem, inner: Mode | None, mode: Mode | None, width: int | None, given: Any
    ) -> None:
        if len(problem.inputs) > 1 or len(problem.active) > 1:
            raise problem.error("sparsity needs one argument in wrt, and one output")
        self._ends = (problem.inputs if inner else problem.active)[0], problem.inputs[0]
        wider = max(self._ends, key=lambda part: part.slot.element.itemsize)
        if wider.slot.element.itemsize < 4:
            raise problem.error(f"SciPy has no sparse array for the numbers of {wider}")
        pattern = self._pattern = _pattern_of(problem, given)
        self._check_sizes(problem, [part.size for part in self._ends])
        sides = {Mode.FORWARD: pattern, Mode.REVERSE: pattern.T.tocsr()}
        mode = mode or min(sides, key=lambda each: _least_colours(sides[each]))
        colours = _colour_columns(sides[mode])
        count = int(colours.max(initial=-1)) + 1
        width = width or chunks.width_for(count, self._ends)
        colouring = _tables(pattern, mode, colours, count, width)
        with stages.building(problem):
            subject, lower = stages.subject_and_lower_orders(problem, inner)
            data = Port(f"the {problem.operator}", (), wider, (pattern.nnz,))
            interface = Interface([*lower, data])
            with new_wrapper(problem, interface, problem.operator.lower()) as wrapper:
                values, (target,) = stages.split_results(wrapper, interface)
                tables = chunks.Tables(*map(wrapper.table, colouring))
                sweep = Request(subject, wrapper.scope, mode, values)
                chunks.sparse_matrix(sweep, width, count, tables, target)
        entries = f"{pattern.nnz:,} entries in {count} colour{'s' * (count != 1)}"
        details = f"{entries}; {mode.name.lower()} at width {width}"
        super().__init__(problem, interface, stages.compile_problem(problem), details, colouring)
        self._check = PatternCheck(problem, inner, mode)
        self._calls: Iterator[int] = itertools.count(1)

    def __call__(self, *given: Any, out: Any = None) -> Any:
        pattern, (*lower, matrix) = self._pattern, out if isinstance(out, tuple) and out else [out]
        if matrix is not None:
            self._check_out(matrix)
            out = (*lower, matrix.data) if lower else matrix.data
        found = super().__call__(*given, out=out)
        if matrix is None:
            data = found[-1] if self._problem.value else found
            parts = data, pattern.indices.copy(), pattern.indptr.copy()
            matrix = sparse.csr_array(parts, shape=pattern.shape)
        else:
            matrix.indices[:], matrix.indptr[:] = pattern.indices, pattern.indptr
        matrix.has_canonical_format = True
        # One point may hide an entry behind a zero. Ever rarer checks cost nothing in the long run.
        if next(self._calls).bit_count() == 1:
            self._verify(given, matrix)
        return (*found[:-1], matrix) if self._problem.value else matrix

    def _verify(self, given: Sequence[Any], matrix: Any) -> None:
        """Once it has failed, every call is checked."""
        shapes = self._shapes([encode(x) for encode, x in zip(self._encoders, given, strict=True)])
        try:
            self._check(given, matrix, [(shapes[x], x.slot.element) for x in self._ends])
        except Error:
            self._calls = itertools.repeat(1)
            raise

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
