"""Gather and scatter. Indices address the leading axes of a table, and are checked first."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from mlir import ir

from enzyme_mlir.autodiff.assertions import same_extents
from enzyme_mlir.ir import buffers, build, types
from enzyme_mlir.ir.build import Extent
from enzyme_mlir.nn import kernel, options
from enzyme_mlir.nn.bodies import arithmetic, as_float, loops, store, widened
from enzyme_mlir.nn.kernel import Kernel, buffer_type
from enzyme_mlir.nn.options import Extents

_INDEX_TYPES = ("i32", "i64", "index")
# The destination is the first operand, so a tie goes to it, and then to the earliest source.
_COMBINERS = {
    "add": "addf",
    "subtract": "subf",
    "multiply": "mulf",
    "max": "maximumf",
    "min": "minimumf",
    "mean": "addf",
}


@kernel.new_module()
def gather(
    name: str,
    src: Extents,
    indices: Extents,
    *,
    dtype: str = "f32",
    index_dtype: str = "i64",
    depth: int = 1,
) -> Kernel:
    """Emit `name(dst, src, indices)`, which sets `dst[i, ...] = src[indices[i], ...]`.

    With a `depth` above 1, the last axis of `indices` holds a position on that many axes.
    """
    with (
        _entry(name, "src", src, indices, dtype, index_dtype, depth) as lookup,
        loops(lookup.leading(), parallel=1) as at,
    ):
        target = lookup.target(at)
        with loops(lookup.row()) as rest:
            store(buffers.load(lookup.table, [*target, *rest]), lookup.rows, [*at, *rest])
    return kernel.finish()


@kernel.new_module()
def scatter(
    name: str,
    dst: Extents,
    indices: Extents,
    op: str = "add",
    *,
    dtype: str = "f32",
    index_dtype: str = "i64",
    depth: int = 1,
) -> Kernel:
    """Emit `name(dst, src, indices)`, which combines `src[i, ...]` into `dst[indices[i], ...]`.

    `op` is "add", "subtract", "multiply", "max", "min", or "mean" to add the mean of the sources.
    """
    combiner = _COMBINERS[options.choice("op", op, _COMBINERS)]
    # So that a GPU's threads may combine the sources in any order.
    flags = "none" if op in ("max", "min") else "reassoc"
    with _entry(name, "dst", dst, indices, dtype, index_dtype, depth) as lookup:
        table, counts = lookup.table, None
        if op == "mean":
            counts = buffers.allocate(build.dims(table)[:depth], types.index())
            buffers.clear(counts)
            with loops(lookup.leading()) as at:
                target = lookup.target(at)
                buffers.write(build.arith("addi", buffers.load(counts, target), 1), counts, target)
        with loops(lookup.leading()) as at:
            target = lookup.target(at)
            count = counts and buffers.load(counts, target)
            with loops(lookup.row()) as rest:
                value, place = buffers.load(lookup.rows, [*at, *rest]), [*target, *rest]
                if count:
                    wide = widened(value)  # A count can be too large for a 16-bit float.
                    share = arithmetic("divf", wide, as_float(count, wide.type))
                    value = as_float(share, value.type)
                store(arithmetic(combiner, buffers.load(table, place), value, flags), table, place)
    return kernel.finish()


class _Lookup(NamedTuple):
    table: ir.Value
    """The buffer that the indices address."""
    rows: ir.Value
    """The buffer with a row for each index."""
    indices: ir.Value
    depth: int

    def leading(self) -> list[Extent]:
        """Return the extents of the axes along which the indices vary."""
        return build.dims(self.indices)[: -1 if self.depth > 1 else None]

    def row(self) -> list[Extent]:
        return build.dims(self.table)[self.depth :]

    def target(self, at: list[ir.Value]) -> list[ir.Value]:
        """Return the position in the table that the indices hold at `at`."""
        places = [[*at, build.index(k)] for k in range(self.depth)] if self.depth > 1 else [at]
        return [build.cast_integer(buffers.load(self.indices, x), types.index()) for x in places]


@contextmanager
def _entry(
    name: str,
    table: str,
    shape: Extents,
    indices: Extents,
    dtype: str,
    index_dtype: str,
    depth: int,
) -> Iterator[_Lookup]:
    """Start the kernel with its checks, so that a call that fails has written nothing.

    `table` says which of "dst" and "src" the indices address.
    """
    extents, places = options.shape(table, shape), options.shape("indices", indices)
    dtype = options.choice("dtype", dtype, options.FLOATS)
    index_dtype = options.choice("index_dtype", index_dtype, _INDEX_TYPES)
    if (depth := options.integer("depth", depth, 1)) > len(extents):
        raise options.refusal("depth", f"at most {len(extents)}, the rank of '{table}'", depth)
    if depth > 1 and places[-1:] != (depth,):
        raise options.refusal("indices", f"a shape that ends in the 'depth' {depth}", indices)
    rows = "src" if table == "dst" else "dst"
    shapes = {table: extents, rows: (*(places[:-1] if depth > 1 else places), *extents[depth:])}
    kinds = {x: buffer_type(shapes[x], dtype) for x in ("dst", "src")}
    kinds["indices"] = buffer_type(places, index_dtype)
    with kernel.entry(name, kinds) as (dst, src, positions):
        given = {"dst": dst, "src": src}
        lookup = _Lookup(given[table], given[rows], positions, depth)
        message = f"the shape of {rows} does not match those of indices and {table}"
        same_extents(build.dims(lookup.rows), [*lookup.leading(), *lookup.row()], message)
        limits = [*map(build.index, build.dims(lookup.table)[:depth])]
        with loops(lookup.leading()) as at:
            for axis, index in enumerate(lookup.target(at)):
                message = f"an index is out of range for axis {axis} of {table}"
                build.require(build.cmpi("ult", index, limits[axis]), message)
        yield lookup
