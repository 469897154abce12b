"""Making the buffers for the results of a call, and reading the other results out of its frame."""

from __future__ import annotations

import ctypes
import math
import struct
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from enzyme_mlir.runtime import arguments
from enzyme_mlir.runtime.arguments import Array, address_of, bounds, unpack_vectors, view_of
from enzyme_mlir.runtime.native import core
from enzyme_mlir.runtime.signature import MAX_COPIED_BYTES, WORD, Kind, Member, Slot

Frame = ctypes.Array[ctypes.c_uint64]


class Owner:
    """Memory of the runtime's in which a result lies. It goes back when the result is dropped."""

    def __init__(self, address: int) -> None:
        self.address, self._release = address, core().release

    def __del__(self) -> None:
        self._release(self.address)


def scalar_reader(slot: Slot, offset: int) -> Callable[[Frame, object], object]:
    """Return the function that reads a scalar: as a Python number, if one holds just that type."""
    dtype = slot.element
    if dtype.kind == "b":
        return lambda frame, _: bool(bytes(frame)[offset] & 1)
    if dtype == np.float64 or dtype.kind in "iu":
        unpack = struct.Struct(dtype.char).unpack_from
        return lambda frame, _: unpack(frame, offset)[0]
    convert = complex if dtype == np.complex128 else lambda number: number
    return lambda frame, _: convert(np.frombuffer(bytes(frame), dtype, 1, offset)[0])


def output_maker(slot: Slot) -> Callable[[], Array]:
    """Return the function that makes a buffer for a result of static shape."""
    shape: Any = slot.shape

    def from_runtime() -> Array:
        """Its memory is aligned as a large buffer must be, and has been faulted in before."""
        size = math.prod(shape) * slot.dtype.itemsize
        if size >> 62 or not (address := core().buffer(size)):
            raise MemoryError
        return view_of(address, shape, None, slot.dtype.itemsize, Owner(address)).view(slot.dtype)

    if slot.vector:
        return lambda: unpack_vectors(arguments.new_vectors(shape, slot), slot)
    return from_runtime if slot.is_large else partial(np.empty, shape, slot.dtype)


def owners_in(frame: Frame, descriptors: Sequence[Member]) -> list[Owner]:
    return [Owner(frame[offset // WORD]) for _, offset in descriptors]


def described_array(
    frame: Frame, member: Member, owner: Owner, owners: Sequence[Owner], buffers: Sequence[Array]
) -> Array:
    """Return the array that a descriptor stands for. `owners` are those of all the results.

    A memref within one of `buffers`, the memref arguments, becomes a view of it. Memrefs that
    share an allocation still do. A large row-major result keeps its memory, and others are copied.
    """
    slot, first = member.slot, member.offset // WORD + 1
    address, *numbers = struct.unpack_from(f"P{slot.words - 1}q", frame, WORD * first)
    rank = len(slot.shape)
    shape: Any = slot.shape if slot.is_plain else tuple(numbers[:rank])
    strides = tuple(numbers[rank:]) or None
    size = math.prod(shape) * slot.dtype.itemsize
    if not size or (slot.kind is Kind.TENSOR and size <= MAX_COPIED_BYTES):
        array = np.empty(shape, slot.dtype)
        ctypes.memmove(address_of(array), address, size)
    elif not owner.address and (within := [x for x in buffers if address in range(*bounds(x))]):
        array = view_of(address, shape, strides, slot.dtype.itemsize, within[0]).view(slot.dtype)
    else:
        array = view_of(address, shape, strides, slot.dtype.itemsize, owner).view(slot.dtype)
        is_shared = sum(other.address == owner.address for other in owners) > 1
        is_worth_keeping = size > MAX_COPIED_BYTES and array.flags.c_contiguous
        if not (owner.address and (is_shared or is_worth_keeping)):
            array = array.copy()
    return unpack_vectors(array, slot) if slot.vector else array
