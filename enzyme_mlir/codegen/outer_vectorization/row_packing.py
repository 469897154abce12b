"""Packs a row that an iteration reads again and again, so that the lanes' rows lie side by side.

    for %c: for %j: load %a[%i, %j]     =>     for %j: %row[%j] = %a[%i, %j]
                                               for %c: for %j: load %row[%j]

That trades many gathers for one, in any nest that meets each item with each of several others.
"""

from __future__ import annotations

from functools import reduce
from itertools import takewhile

from mlir import ir

from enzyme_mlir.analysis.indices import Sum, is_inside
from enzyme_mlir.analysis.joins import Range
from enzyme_mlir.codegen.outer_vectorization.uniformity import Uniformity
from enzyme_mlir.ir import buffers, build, rewrite, types, walk

_Row = tuple[ir.Value, ...]
"""A buffer, and all indices but the last."""


def pack_rows(uniformity: Uniformity) -> bool:
    """Return whether there were any such rows, which makes `uniformity` out of date."""
    loop, rows = uniformity.loop, dict[_Row, dict[ir.Operation, ir.Value]]()
    written = {store.operands[1] for store in walk.named(loop, "memref.store")}
    for op in uniformity.apart:
        if op.name == "memref.load" and len(op.operands) > 2:
            buffer, *leading, last = op.operands
            is_fixed = all(
                walk.block_of(x) == walk.body(loop) for x in leading if is_inside(x, loop)
            )
            is_constant = buffer not in written and not is_inside(buffer, loop)
            if is_fixed and is_constant and (length := _length(op, last, loop)) is not None:
                rows.setdefault((buffer, *leading), {})[op] = length
    for row, loads in rows.items():
        _copy(loop, row, loads)
    return bool(rows)


def _length(load: ir.Operation, index: ir.Value, loop: ir.Operation) -> ir.Value | None:
    """Return n, if `load` walks the first n elements of a row, up or down, in a further loop."""
    around = [x for x in takewhile(loop.__ne__, walk.ancestors(load)) if x.name == "scf.for"]
    for inner in around if len(around) > 1 else ():
        iterations, iv = Range.of(inner), Sum.of(walk.body(inner).arguments[0])
        is_plain = [*map(walk.constant_int, (iterations.lower, iterations.step))] == [0, 1]
        backwards = Sum.of(iterations.upper).plus(iv, -1).plus(Sum(frozenset(), 1), -1)
        if is_plain and not is_inside(iterations.upper, loop) and Sum.of(index) in (iv, backwards):
            return iterations.upper
    return None


def _copy(loop: ir.Operation, row: _Row, loads: dict[ir.Operation, ir.Value]) -> None:
    (buffer, *leading), block = row, walk.body(loop)
    with build.before(loop):
        *extents, width = map(build.index, build.dims(buffer))
        longest = reduce(lambda a, b: build.arith("maxsi", a, b), loads.values(), build.index(0))
        length = build.arith("minsi", longest, width)

    def move(column: ir.Value, _: list[ir.Value]) -> list[ir.Value]:
        buffers.write(buffers.load(buffer, [*leading, column]), copy, [column])
        return []

    with build.before(next(x for x in walk.ancestors(next(iter(loads))) if x.block == block)):
        copy = buffers.allocate([length], types.element(buffer.type))
        # An iteration whose loads never run need not have a row.
        count = length
        for index, extent in zip(leading, extents, strict=True):
            count = build.select(build.cmpi("ult", index, extent), count, build.index(0))
        build.for_loop(0, count, [], move)
    with build.before(walk.terminator(block)):
        buffers.free(copy)
    for load in loads:
        with build.before(load):
            rewrite.replace(load, [buffers.load(copy, [load.operands[-1]])])
