"""Gather and scatter. Indices address the leading axes of a table, and are checked first."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from enzyme_mlir.nn import options
from enzyme_mlir.nn.kernel import Kernel, kernel_of
from enzyme_mlir.nn.options import Extents
from enzyme_mlir.nn.writer import Buffer, Function, Index

_INDEX_TYPES = ("i32", "i64", "index")
# The destination is the first operand, so a tie goes to it, and then to the earliest source.
_COMBINERS = {
    "add": "arith.addf",
    "subtract": "arith.subf",
    "multiply": "arith.mulf",
    "max": "arith.maximumf",
    "min": "arith.minimumf",
    "mean": "arith.addf",
}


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
    lookup = _Lookup.of("src", src, "dst", indices, dtype, index_dtype, depth)
    dst, table = lookup.rows, lookup.table
    f = lookup.entry(name, dst, table)
    with f.loops(lookup.count(f), parallel=1) as at:
        target = lookup.target(f, at)
        with f.loops(f.extents(table)[depth:]) as element:
            f.store(f.load(table, [*target, *element]), dst, [*at, *element])
    return kernel_of(dst.shape, f)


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
    flags = "" if op in ("max", "min") else " fastmath<reassoc>"
    lookup = _Lookup.of("dst", dst, "src", indices, dtype, index_dtype, depth)
    table, src = lookup.table, lookup.rows
    f = lookup.entry(name, table, src)

    def combine(counts: Buffer | None) -> None:
        with f.loops(lookup.count(f)) as at:
            target = lookup.target(f, at)
            # A count can be too large for a 16-bit float.
            wide = "f64" if dtype == "f64" else "f32"
            count = counts and f.to_float(f.load(counts, target), wide)
            with f.loops(f.extents(table)[depth:]) as element:
                value = f.load(src, [*at, *element])
                if count:
                    value = f.convert("arith.extf", value, dtype, wide)
                    value = f.apply("arith.divf", wide, value, count)
                    value = f.convert("arith.truncf", value, wide, dtype)
                place = [*target, *element]
                operands = f"{f.load(table, place)}, {value}{flags}"
                f.store(f.apply(combiner, dtype, operands), table, place)

    if op == "mean":
        with f.scratch(f.extents(table)[:depth], "index") as counts:
            f.fill(counts, 0)
            with f.loops(lookup.count(f)) as at:
                f.update("arith.addi", counts, lookup.target(f, at), f.index(1))
            combine(counts)
    else:
        combine(None)
    return kernel_of(table.shape, f)


@dataclass(frozen=True)
class _Lookup:
    table: Buffer
    """The buffer that the indices address."""
    rows: Buffer
    """The buffer with a row for each index."""
    indices: Buffer
    depth: int

    @staticmethod
    def of(
        table: str,
        shape: Extents,
        rows: str,
        indices: Extents,
        dtype: str,
        index_dtype: str,
        depth: int,
    ) -> _Lookup:
        extents, places = options.shape(table, shape), options.shape("indices", indices)
        dtype = options.choice("dtype", dtype, options.FLOATS)
        index_dtype = options.choice("index_dtype", index_dtype, _INDEX_TYPES)
        if (depth := options.integer("depth", depth, 1)) > len(extents):
            raise options.refusal("depth", f"at most {len(extents)}, the rank of '{table}'", depth)
        if depth > 1 and places[-1:] != (depth,):
            raise options.refusal("indices", f"a shape that ends in the 'depth' {depth}", indices)
        leading = places[:-1] if depth > 1 else places
        return _Lookup(
            Buffer(f"%{table}", extents, dtype),
            Buffer(f"%{rows}", (*leading, *extents[depth:]), dtype),
            Buffer("%indices", places, index_dtype),
            depth,
        )

    def count(self, f: Function) -> list[Index]:
        """Return the extents of the axes along which the indices vary."""
        extents = f.extents(self.indices)
        return extents[:-1] if self.depth > 1 else extents

    def target(self, f: Function, at: Sequence[str]) -> list[str]:
        """Return the position in the table that the indices hold at `at`."""
        places = [[*at, f.index(k)] for k in range(self.depth)] if self.depth > 1 else [list(at)]
        return [
            f.convert("arith.index_cast", f.load(self.indices, x), self.indices.element, "index")
            for x in places
        ]

    def entry(self, name: str, dst: Buffer, src: Buffer) -> Function:
        """Start the kernel with its checks, so that a call that fails has written nothing."""
        f = Function(options.function_name(name), [dst, src, self.indices], is_public=True)
        extents, count = f.extents(self.table), self.count(f)
        table, rows = self.table.name[1:], self.rows.name[1:]
        message = f"the shape of {rows} does not match those of indices and {table}"
        f.require_equal(f.extents(self.rows), [*count, *extents[self.depth :]], message)
        f.require_apart(dst, src)
        f.require_apart(dst, self.indices)
        with f.loops(count) as at:
            for axis, index in enumerate(self.target(f, at)):
                inside = f.on_indices("arith.cmpi ult,", index, extents[axis])
                f.require(inside, f"an index is out of range for axis {axis} of {table}")
        return f
