"""Packs a row that an iteration reads again and again, so that the lanes' rows lie side by side.

    for %c: for %j: load %a[%i, %j]     =>     for %j: %row[%j] = %a[%i, %j]
                                               for %c: for %j: load %row[%j]

That trades many gathers for one, in any nest that meets each item with each of several others.
"""

from __future__ import annotations

from functools import partial, reduce
from typing import NamedTuple

from mlir import ir

from enzyme_mlir.analysis.indices import Sum, is_inside
from enzyme_mlir.codegen.outer_vectorization.uniformity import Uniformity
from enzyme_mlir.ir import buffers, build, rewrite, types, walk


class _Row(NamedTuple):
    buffer: ir.Value
    leading: tuple[ir.Value, ...]
    """All indices but the last."""
    first: Sum
    """The least last index."""


def pack_rows(uniformity: Uniformity) -> bool:
    """Return whether there were any such rows, which makes `uniformity` out of date."""
    loop, rows = uniformity.loop, dict[_Row, dict[ir.Operation, ir.Value]]()
    written = {store.operands[1] for store in walk.named(loop, "memref.store")}
    for op in uniformity.apart:
        if op.name == "memref.load" and len(op.operands) > 2:
            buffer, *leading, _ = op.operands
            places = {walk.block_of(x) for x in leading if is_inside(x, loop)}
            is_constant = buffer not in written and not is_inside(buffer, loop)
            if places <= {walk.body(loop)} and is_constant and (span := _span(op, loop)):
                rows.setdefault(_Row(buffer, tuple(leading), span[0]), {})[op] = span[1]
    for row, loads in rows.items():
        _pack(loop, row, loads)
    return bool(rows)


def _span(load: ir.Operation, loop: ir.Operation) -> tuple[Sum, ir.Value] | None:
    """Return the start and length of what `load` walks, up or down, in a further loop."""
    around = [x for x in walk.around(load, loop) if x.name == "scf.for"]
    index = Sum.of(load.operands[-1])
    for inner in around if len(around) > 1 else ():
        (lower, upper, step), iv = list(inner.operands)[:3], walk.body(inner).arguments[0]
        slope = dict(index.terms).get(iv, 0)
        first = index.plus(Sum.of(iv), -slope)
        is_fixed = not any(is_inside(x, loop) for x in (upper, *dict(first.terms)))
        if is_fixed and slope in (1, -1) and [*map(walk.constant_int, (lower, step))] == [0, 1]:
            last = Sum.of(upper).plus(Sum(frozenset(), 1), -1)
            return first if slope > 0 else first.plus(last, -1), upper
    return None


def _pack(loop: ir.Operation, row: _Row, loads: dict[ir.Operation, ir.Value]) -> None:
    block = walk.body(loop)
    with build.before(loop):
        *extents, width = map(build.index, build.dims(row.buffer))
        terms = (build.multiply(*term) for term in row.first.terms)
        first = reduce(partial(build.arith, "addi"), terms, build.index(row.first.constant))
        length = reduce(partial(build.arith, "maxsi"), loads.values(), build.index(0))
        # Loads that never run need not have their elements, or even a row.
        start = build.arith("maxsi", first, 0)
        stop = build.arith("minsi", build.add(first, length), width)

    def move(column: ir.Value) -> None:
        element = buffers.load(row.buffer, [*row.leading, column])
        buffers.write(element, packed, [build.arith("subi", column, first)])

    with build.before(walk.holder(next(iter(loads)), block)):
        packed = buffers.allocate([length], types.element(row.buffer.type))
        for index, extent in zip(row.leading, extents, strict=True):
            stop = build.select(build.cmpi("ult", index, extent), stop, build.index(0))
        build.each(start, stop, 1, move)
    with build.before(walk.terminator(block)):
        buffers.free(packed)
    for load in loads:
        with build.before(load):
            place = build.arith("subi", load.operands[-1], first)
            rewrite.replace(load, [buffers.load(packed, [place])])
