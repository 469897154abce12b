"""Building what a kernel knows of its grid: ids, barriers, shared memory and raw buffers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager

from mlir import ir

from enzyme_mlir.backends.cuda.chip import ALIGNMENT, SHARED_BYTES
from enzyme_mlir.ir import build, llvm, types, walk
from enzyme_mlir.ir.addresses import element_bytes
from enzyme_mlir.ir.build import Extent

SHARED_SPACE = 3
MONOTONIC = 2
"""The weakest ordering of an atomic access, as LLVM numbers it."""


def query(name: str) -> ir.Value:
    """Build `gpu.<name>`. Grids have one dimension."""
    dimension = {"dimension": ir.Attribute.parse("#gpu<dim x>")}
    return build.value(f"gpu.{name}", [], types.index(), dimension)


def is_first() -> ir.Value:
    """Build whether this is the first thread of its block."""
    return build.cmpi("eq", query("thread_id"), 0)


def only_if(condition: ir.Value, holds: bool = True) -> AbstractContextManager[None]:
    """Build, meanwhile, what runs only if `condition` has the value `holds`."""
    return build.at_start(walk.body(build.if_else(condition, list), 0 if holds else 1))


def barrier() -> None:
    build.op("gpu.barrier")


def warp_barrier() -> None:
    build.op("nvvm.bar.warp.sync", [build.constant(-1, types.integer(32))])


def in_all_lanes(condition: ir.Value) -> ir.Value:
    """Build whether `condition` holds in every thread of the warp, all of which must ask."""
    everyone, kind = build.constant(-1, types.integer(32)), "#nvvm<vote_sync_kind all>"
    attributes = {"kind": ir.Attribute.parse(kind)}
    return build.value("nvvm.vote.sync", [everyone, condition], condition.type, attributes)


def advance(pointer: ir.Value, count: ir.Value, size: int = 8) -> ir.Value:
    """Build a pointer that is `count` elements of `size` bytes further on."""
    index = build.cast_integer(count, types.integer(64))
    return llvm.element_pointer(pointer, types.integer(8 * size), [index])


def buffer_at(
    pointer: ir.Value, type_: ir.Type, offset: Extent, sizes_and_strides: Sequence[Extent]
) -> ir.Value:
    """Build the descriptor of a buffer whose base is `pointer`."""
    rank, i64 = len(sizes_and_strides) // 2, types.integer(64)
    arrays = f", array<{rank} x i64>" * 2 if rank else ""
    made = build.value(
        "llvm.mlir.poison", [], ir.Type.parse(f"!llvm.struct<(ptr, ptr, i64{arrays})>")
    )
    places = [[0], [1], [2], *([field, axis] for field in (3, 4) for axis in range(rank))]
    numbers = [build.cast_integer(build.index(x), i64) for x in (offset, *sizes_and_strides)]
    for place, field in zip(places, [pointer, pointer, *numbers], strict=True):
        made = build.value("llvm.insertvalue", [made, field], None, {"position": build.i64s(place)})
    return build.value("builtin.unrealized_conversion_cast", [made], type_)


def load_in_block(element: ir.Value) -> ir.Value:
    """Build an atomic load of a buffer of rank 0, which other threads of the block may set."""
    descriptor = ir.Type.parse("!llvm.struct<(ptr, ptr, i64)>")
    fields = build.value("builtin.unrealized_conversion_cast", [element], descriptor)
    type_ = types.element(element.type)
    attributes = {
        "ordering": build.i64(MONOTONIC),
        "syncscope": ir.StringAttr.get("block"),
        "alignment": build.i64(element_bytes(type_)),
    }
    return llvm.load(llvm.member(fields, 1), type_, attributes)


class SharedMemory:
    """The shared memory of one kernel."""

    def __init__(self, function: ir.Operation) -> None:
        found = [ir.MemRefType(op.result.type) for op in walk.named(function, "memref.get_global")]
        taken = [x for x in found if x.memory_space == build.i64(SHARED_SPACE)]
        self._function, self._count = function, len(taken)
        self.room = SHARED_BYTES - sum(self.size(types.shape(x), types.element(x)) for x in taken)

    @staticmethod
    def size(extents: Sequence[int], element: ir.Type) -> int:
        return -(-math.prod(extents) * element_bytes(element) // ALIGNMENT) * ALIGNMENT

    def allocate(self, extents: Sequence[int], element: ir.Type) -> ir.Value:
        """Build a buffer that all threads of a block see."""
        name = f"{walk.symbol_name(self._function)}_shared{self._count}"
        self._count += 1
        self.room -= self.size(extents, element)
        type_ = ir.MemRefType.get(list(extents), element, memory_space=build.i64(SHARED_SPACE))
        attributes = {
            "sym_name": ir.StringAttr.get(name),
            "sym_visibility": ir.StringAttr.get("private"),
            "type": ir.TypeAttr.get(type_),
            "initial_value": ir.UnitAttr.get(),
            "alignment": build.i64(ALIGNMENT),
        }
        with build.before(self._function):
            build.op("memref.global", attributes=attributes)
        buffer = build.value(
            "memref.get_global", [], type_, {"name": ir.FlatSymbolRefAttr.get(name)}
        )
        return build.value("memref.memory_space_cast", [buffer], types.memref(extents, element))
