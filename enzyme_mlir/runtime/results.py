"""Reading the results of a call out of its frame."""

from __future__ import annotations

import ctypes
import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from enzyme_mlir.runtime.arguments import Array, address_of, bounds, unpack_vectors
from enzyme_mlir.runtime.signature import MAX_COPIED_BYTES, WORD, Kind, Slot
from enzyme_mlir.runtime.support import Arena, Block, support

Frame = ctypes.Array[ctypes.c_uint64]


def scalar_reader(slot: Slot, offset: int) -> Callable[[Frame], object]:
    """Return the function that reads a scalar: as a Python number, if one holds just that type."""
    dtype = slot.element
    if dtype.kind == "b":
        return lambda frame: bool(frame[offset // WORD] & 1)
    if dtype == np.float64 or dtype.kind in "iu":
        unpack = struct.Struct(dtype.char).unpack_from
        return lambda frame: unpack(frame, offset)[0]
    convert = complex if dtype == np.complex128 else lambda number: number
    return lambda frame: convert(np.frombuffer(bytes(frame), dtype, 1, offset)[0])


@dataclass(frozen=True)
class _Memory:
    """Raw memory as NumPy wants to see it, and the object that keeps it alive."""

    __array_interface__: dict[str, Any]
    owner: object


def _view(address: int, like: Array | _Descriptor, owner: Array | Block | None) -> Array:
    interface = {
        "version": 3,
        "data": (address, isinstance(owner, np.ndarray) and not owner.flags.writeable),
        "typestr": f"|V{like.dtype.itemsize}",
        "shape": like.shape,
        "strides": like.strides,
    }
    return np.asarray(_Memory(interface, owner)).view(like.dtype)


class _Descriptor(NamedTuple):
    allocation: int
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[np.generic]

    @staticmethod
    def read(frame: Frame, offset: int, slot: Slot) -> _Descriptor:
        rank, size = len(slot.shape), slot.dtype.itemsize
        allocation, aligned, start, *rest = struct.unpack_from(f"2Q{1 + 2 * rank}q", frame, offset)
        strides = tuple(stride * size for stride in rest[rank:])
        return _Descriptor(allocation, aligned + start * size, (*rest[:rank],), strides, slot.dtype)


def take_returned(
    frame: Frame, slots: Sequence[Slot], buffers: Sequence[Array], arena: Arena
) -> list[Array]:
    """Return the arrays that the entry returned, none of them in memory that the arena owns.

    A memref within one of `buffers`, the memref arguments, becomes a view of it. Memrefs that
    share an allocation still do. A large result that shares with none keeps its memory.
    """
    arrays: dict[int, Array] = {}
    allocations: dict[int, dict[int, Array]] = {}
    descriptors, offset = [], 0
    for slot in slots:
        descriptors.append(_Descriptor.read(frame, offset, slot))
        offset += slot.descriptor_bytes
    for position, (slot, found) in enumerate(zip(slots, descriptors, strict=True)):
        if (kept := _keep(found, descriptors, arena)) is not None:
            arrays[position] = kept
        elif slot.kind is not Kind.MEMREF or 0 in found.shape:
            copy = arrays[position] = np.empty(found.shape, slot.dtype)
            ctypes.memmove(address_of(copy), found.address, copy.nbytes)
        elif found.allocation == 0 and (owner := _owner(found.address, buffers)) is not None:
            arrays[position] = _view(found.address, found, owner)
        else:
            allocations.setdefault(found.allocation, {})[position] = _view(
                found.address, found, None
            )
    for views in allocations.values():
        arrays.update(zip(views, _copy_together(list(views.values())), strict=True))
    return [
        unpack_vectors(arrays[position], slot) if slot.vector else arrays[position]
        for position, slot in enumerate(slots)
    ]


def _keep(found: _Descriptor, results: Sequence[_Descriptor], arena: Arena) -> Array | None:
    """Return an array that takes over the memory of a large row-major result."""
    if (
        math.prod(found.shape) * found.dtype.itemsize <= MAX_COPIED_BYTES
        or sum(other.allocation == found.allocation for other in results) > 1
        or not _view(found.address, found, None).flags.c_contiguous
    ):
        return None
    block = support().detach(arena, found.allocation)
    return _view(found.address, found, Block(support(), block)) if block else None


def _owner(address: int, buffers: Sequence[Array]) -> Array | None:
    return next((x for x in buffers if address in range(*bounds(x))), None)


def _copy_together(views: Sequence[Array]) -> list[Array]:
    if len(views) == 1:
        return [views[0].copy()]
    lows, highs = zip(*map(bounds, views), strict=True)
    copy = np.empty(max(highs) - min(lows), np.uint8)
    ctypes.memmove(address_of(copy), min(lows), copy.nbytes)
    starts = (address_of(view) - min(lows) for view in views)
    return [
        np.ndarray(view.shape, view.dtype, copy, start, view.strides)
        for view, start in zip(views, starts, strict=True)
    ]
