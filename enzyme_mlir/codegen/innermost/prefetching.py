"""Prefetches the lanes that an innermost loop will soon reach.

    for j                           for j
      read d[i, j]          =>        prefetch d[i, j + 32]
                                      read d[i, j]

Each iteration of such a loop starts a new cache line of each row, which is more than the hardware
fetches ahead by itself. Where the lanes straddle two lines, a miss costs more still.
"""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.analysis.indices import Element, Sum, is_invariant
from enzyme_mlir.analysis.loop_candidates import row_loops
from enzyme_mlir.codegen import simd
from enzyme_mlir.codegen.target import Target
from enzyme_mlir.ir import build, remarks, types, walk
from enzyme_mlir.ir.addresses import element_bytes

_LANE_ACCESSES = ("enzyme.read", "enzyme.write")
_LINES_AHEAD = 32
_MAX_LINES = 16
"""The most that one iteration prefetches."""


def prefetch_lanes(module: ir.Operation, target: Target) -> None:
    if walk.named(module, *_LANE_ACCESSES):
        for loop in row_loops(module, 2 * _LINES_AHEAD):
            _prefetch_in(loop, target)


def _prefetch_in(loop: ir.Operation, target: Target) -> None:
    iv, lines = walk.body(loop).arguments[0], dict[object, tuple[ir.Operation, list[int]]]()
    for op in (x for x in walk.ops(walk.body(loop)) if x.name in _LANE_ACCESSES):
        element = Element.of(op)
        if element is None or not (line := _lanes_in_line(element, target)):
            continue
        sums, width = list(map(Sum.of, element.indices)), types.shape(element.buffer.type)[0]
        slopes = [dict(index.terms).get(iv, 0) for index in sums]
        others = [element.buffer, *(x for index in sums for x, _ in index.terms if x != iv)]
        if any(slopes) and all(is_invariant(x, loop) for x in others):
            row = [x.terms if slope else x for x, slope in zip(sums, slopes, strict=True)]
            ahead = max(_LINES_AHEAD * line // width, 1)
            for lane in range(0, width, line):
                lines[element.buffer, lane, *row] = op, [lane, *(ahead * x for x in slopes)]
    if 0 < len(lines) <= _MAX_LINES:
        remarks.on_loop(loop, "prefetched lanes")
        for op, offsets in lines.values():
            _prefetch(op, offsets)


def _lanes_in_line(element: Element, target: Target) -> int | None:
    """Return how many lanes fill a cache line, if these may be adjacent and fill half of one."""
    type_ = element.buffer.type
    extents = types.shape(type_)
    is_given = types.is_strided(type_) and not types.has_identity_layout(type_)
    if not is_given or len(extents) != 1 + len(element.indices):
        return None
    count = target.cache_line_bytes // element_bytes(types.element(type_))
    is_adjacent = types.layout(type_).strides[0] in (1, types.DYNAMIC)
    return count if is_adjacent and count / 2 <= extents[0] <= simd.MAX_ELEMENTS else None


def _prefetch(access: ir.Operation, offsets: list[int]) -> None:
    buffer, *indices = list(access.operands)[access.name == "enzyme.write" :]
    attributes = {
        "isWrite": ir.BoolAttr.get(False),
        "isDataCache": ir.BoolAttr.get(True),
        "localityHint": ir.IntegerAttr.get(types.integer(32), 3),
    }
    with build.before(access):
        lane, *steps = offsets
        place = [build.arith("addi", *pair) for pair in zip(indices, steps, strict=True)]
        build.op("memref.prefetch", [buffer, build.index(lane), *place], (), attributes)
