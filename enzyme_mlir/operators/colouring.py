"""Colouring the columns of a sparsity pattern, so that no two of one colour meet in a row."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
import rustworkx
from scipy import sparse

from enzyme_mlir.runtime.arguments import Array


class Entries(NamedTuple):
    """The entries of a pattern, by the chunk of lanes that computes them."""

    bounds: Array
    """Where those of each chunk start in the tables below, and where the last end."""
    sources: Array
    """The place of each among the products of its chunk."""
    targets: Array
    """Its place in the CSR array."""
    weights: Array
    """The weight of its column."""


class Colouring:
    """A CSR array's columns in colours. As many as `free_lanes` get a colour each.

    The data of `pattern` number its entries, in the order of the result.
    """

    def __init__(self, pattern: Any, free_lanes: int) -> None:
        columns = pattern.shape[1]
        # With a long row little could be saved, and the graph would be nearly complete.
        is_dense = columns <= free_lanes or 2 * least_colours(pattern) > columns + 16
        self.pattern = pattern.astype(bool)
        self._places = pattern.data - 1
        self.colours = _narrowed(np.arange(columns) if is_dense else _colours(self.pattern))
        self.count = len(np.unique(self.colours))
        self.weighs = self.count < columns
        """Whether columns share a colour, so that a lane of weights must tell them apart."""
        self.directions = self.count + self.weighs
        self.weights = np.random.default_rng(0).uniform(1, 2, columns).astype(np.float32)

    def seeds(self, width: int, dtype: np.dtype[np.generic]) -> Array:
        """Return the seeds of all directions, flattened from columns by lanes."""
        seeds = (self.colours[:, np.newaxis] == np.arange(width)).astype(dtype)
        if self.weighs:
            seeds[:, self.count] = -self.weights
        return seeds.ravel()

    def entries(self, width: int) -> Entries:
        rows, columns = (x.astype(np.int64) for x in self.pattern.nonzero())
        chunk, lane = np.divmod(self.colours[columns].astype(np.int64), width)
        order = np.lexsort((self._places, chunk))
        chunks = max(math.ceil(self.directions / width), 1)
        bounds = np.searchsorted(chunk[order], np.arange(chunks + 1))
        tables = bounds, (rows * width + lane)[order], self._places[order]
        return Entries._make([*map(_narrowed, tables), self.weights[columns[order]]])


def least_colours(pattern: Any) -> int:
    """The columns that meet in one row need a colour each."""
    return int(np.diff(pattern.indptr).max(initial=0))


def _colours(pattern: Any) -> Array:
    count, meeting = pattern.shape[1], sparse.triu(pattern.T @ pattern, k=1, format="coo")
    graph: rustworkx.PyGraph[None, None] = rustworkx.PyGraph()
    graph.add_nodes_from([None] * count)
    graph.add_edges_from_no_data(list(zip(meeting.row.tolist(), meeting.col.tolist(), strict=True)))
    found = rustworkx.graph_greedy_color(graph, strategy=rustworkx.ColoringStrategy.Saturation)
    return np.array([found[column] for column in range(count)], np.int64)


def _narrowed(table: Array) -> Array:
    return table.astype(np.min_scalar_type(table.max(initial=0)))
