"""Checking Python arguments, and turning them into the fields of a frame."""

from __future__ import annotations

import ctypes
import math
import operator
import struct
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import reduce
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from enzyme_mlir.runtime.signature import LARGE_ALIGNMENT, Kind, Member, Slot

Array = NDArray[Any]

_MAX_RANK = 32
_DATA_OFFSET = object.__basicsize__
_word_at = ctypes.c_size_t.from_address


class Mismatch(Exception):
    """An argument does not fit its slot. The message goes on from the argument's name."""


def address_of(array: Array) -> int:
    """Read the data pointer as NumPy's C API does, ten times faster than `array.ctypes.data`."""
    return _word_at(id(array) + _DATA_OFFSET).value


def bounds(array: Array) -> tuple[int, int]:
    """Return the first address that `array` touches, and the one after its last."""
    low = high = address_of(array)
    if array.flags.forc:
        return low, low + array.nbytes
    for extent, stride in zip(array.shape, array.strides, strict=True):
        if stride < 0:
            low += (extent - 1) * stride
        else:
            high += (extent - 1) * stride
    return low, high + array.itemsize


def view_of(
    address: int,
    shape: Sequence[int],
    strides: Sequence[int] | None,
    size: int,
    holder: object = None,
) -> Array:
    """View raw elements of `size` bytes, which `holder` keeps alive. Strides are in bytes."""
    interface = {
        "version": 3,
        "data": (address, isinstance(holder, np.ndarray) and not holder.flags.writeable),
        "typestr": f"|V{size}",
        "shape": tuple(shape),
        "strides": None if strides is None else tuple(strides),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, holder=holder))


def array_at(address: int, shape: Sequence[int], strides: Sequence[int], size: int) -> Array:
    """Describe elements of `size` bytes that may not be touched, to ask what they overlap."""
    return view_of(address, shape, [stride * size for stride in strides], size)


def overlaps_itself(array: Array) -> bool:
    """Whether two elements of `array` lie in one place."""
    axes = sorted((abs(s), n) for s, n in zip(array.strides, array.shape, strict=True) if n > 1)
    reach = 0
    for stride, extent in axes if array.size else ():
        if not stride:
            return True
        if stride <= reach:
            offsets = reduce(np.add.outer, [step * np.arange(count) for step, count in axes])
            return len(np.unique(offsets)) < array.size
        reach += stride * (extent - 1)
    return False


def packer(members: Sequence[Member]) -> struct.Struct:
    """Return what stores the fields of these members, as the encoders give them, in a frame."""
    parts, end = [], 0
    for slot, offset in members:
        if slot.kind is not Kind.SCALAR:
            fields = f"P{slot.words - 1}q"
        elif slot.element == np.float64 or slot.element.kind in "biu":
            fields = slot.element.char.lower()
        else:
            fields = f"{slot.element.itemsize}s"
        parts.append(f"{offset - end}x{fields}")
        end = offset + struct.calcsize(fields)
    return struct.Struct("".join(parts))


def _is_number(value: object, kinds: str) -> bool:
    """Whether `value` is one number of one of these kinds. NumPy knows bfloat16 as kind V."""
    if isinstance(value, (np.generic, np.ndarray)):
        _refuse_masked(value)
        kind = "f" if value.dtype.name == "bfloat16" else value.dtype.kind
        return value.ndim == 0 and kind in kinds
    return isinstance(value, (int, float, complex)) and np.dtype(type(value)).kind in kinds


def _described(value: object) -> str:
    if isinstance(value, np.ndarray):
        return f"an array of {value.dtype} with shape {value.shape}"
    return type(value).__name__


def _refuse_masked(value: object) -> None:
    if isinstance(value, np.ndarray) and type(value) is not np.ndarray and np.ma.is_masked(value):
        raise Mismatch("has masked elements")


def scalar_encoder(slot: Slot) -> Callable[[Any], object]:
    """Return the function that gives the one field of a scalar argument."""
    dtype = slot.element
    if dtype.kind in "biu":
        return _integer_encoder(1 if dtype.kind == "b" else 8 * dtype.itemsize)
    kinds, wanted = ("biufc", "a number") if dtype.kind == "c" else ("biuf", "a real number")
    is_double, convert = dtype == np.float64, complex if dtype.kind == "c" else float

    def encode(value: Any) -> object:
        if not isinstance(value, float) and type(value) is not dtype.type:
            if not _is_number(value, kinds):
                raise Mismatch(f"must be {wanted}, not {_described(value)}")
            try:
                value = convert(value)
            except OverflowError:
                raise Mismatch("is too large") from None
        return value if is_double else np.array(value, dtype).tobytes()

    return encode


def as_scalar(value: object, dtype: np.dtype[np.generic]) -> Array:
    """Return a scalar argument as an array of rank 0."""
    field = scalar_encoder(Slot(Kind.SCALAR, "", dtype))(value)
    if isinstance(field, bytes):
        return np.frombuffer(field, dtype).reshape(()).copy()
    return np.array(field).astype(dtype)


def _integer_encoder(bits: int) -> Callable[[Any], object]:
    """MLIR's integers have no sign, so either reading of the bits is in range."""
    low, high = -(1 << bits - 1), 1 << bits

    def encode(value: Any) -> object:
        if type(value) is not int:
            if not _is_number(value, "biu"):
                raise Mismatch(f"must be an integer, not {_described(value)}")
            value = int(value)
        if not low <= value < high:
            raise Mismatch(f"is {value}, which does not fit")
        return value - high if value >= -low else value

    return encode


def as_array(value: object, slot: Slot) -> Array:
    """Return `value` as an array of the slot's elements. Only a tensor may come as a list."""
    dtype = slot.element
    if not isinstance(value, np.ndarray):
        if slot.kind in (Kind.MEMREF, Kind.POINTER):
            raise Mismatch(f"must be a NumPy array, not {_described(value)}")
        value = converted(value, dtype)
    _refuse_masked(value)
    if slot.kind is Kind.POINTER:
        if value.dtype.hasobject:
            raise Mismatch("must not hold Python objects")
        if not value.dtype.isnative:
            raise Mismatch(f"must have this machine's byte order, unlike {value.dtype}")
    elif value.dtype != dtype and not (dtype.kind == "i" and value.dtype == f"u{dtype.itemsize}"):
        raise Mismatch(f"must have dtype {dtype}, not {value.dtype}")
    return np.asarray(value)


def converted(value: object, dtype: np.dtype[np.generic]) -> Array:
    """Return another library's array as it is, and lists or numbers as an array of `dtype`."""
    return unmasked(value) if hasattr(value, "dtype") else _stacked(value, dtype, ())


def unmasked(value: object) -> Array:
    """Return `value` as NumPy takes it, unless NumPy would drop a mask."""
    try:
        array = np.asanyarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise Mismatch(f"cannot be made a NumPy array: {error}") from None
    _refuse_masked(array)
    return np.asarray(array)


def _stacked(value: object, dtype: np.dtype[np.generic], at: tuple[int, ...]) -> Array:
    """Convert each number in the element `at` of an argument as a scalar argument would be."""
    if isinstance(value, Sequence) and not isinstance(value, (str, bytes, memoryview)):
        items = value
    else:
        try:
            array = unmasked(value)
            if not array.ndim:
                return as_scalar(value if array.dtype.kind in "OSU" else array[()], dtype)
        except Mismatch as mismatch:
            raise _in_element(at, str(mismatch)) from None
        if not array.size or np.can_cast(array.dtype, dtype):
            return array.astype(dtype)
        items = array.tolist()
    if (row := _plain_row(items, dtype)) is not None:
        return row
    if len(at) == _MAX_RANK:
        raise Mismatch(f"has lists nested more than {_MAX_RANK} deep")
    rows = [_stacked(item, dtype, (*at, position)) for position, item in enumerate(items)]
    for position, row in enumerate(rows):
        if row.shape != rows[0].shape:
            raise _in_element((*at, position), shape_mismatch(rows[0].shape, row.shape))
    return np.array(rows, dtype)


def _plain_row(row: Sequence[Any], dtype: np.dtype[np.generic]) -> Array | None:
    """Convert a list of Python numbers at once, if each is plainly one that `dtype` takes."""
    found = set(map(type, row))
    if dtype.kind in "biu":
        bits = 1 if dtype.kind == "b" else 8 * dtype.itemsize - (dtype.kind == "i")
        low, high = -(1 << bits) * (dtype.kind == "i"), (1 << bits) - 1
        fits = found <= {bool, int} and low <= min(row, default=0) and max(row, default=0) <= high
        return np.array(row, dtype) if fits else None
    with suppress(OverflowError):
        if found <= {bool, int, float}:
            return np.array(row, np.float64).astype(dtype)
    return np.array(row, dtype) if dtype.kind == "c" and found <= {float, complex} else None


def _in_element(at: tuple[int, ...], problem: str) -> Mismatch:
    return Mismatch(f"has an element {list(at)} that {problem}" if at else problem)


def array_checker(slot: Slot) -> Callable[[Any], Array]:
    """Return the function that gives the array to pass for an argument: a tensor may be copied."""
    dtype, shape, is_value = slot.dtype, slot.shape, slot.kind in (Kind.TENSOR, Kind.VECTOR)
    is_pointer, is_row_major = slot.kind is Kind.POINTER, slot.strides is None
    static_axes = [axis for axis, extent in enumerate(shape) if extent is not None]
    static_extents = operator.itemgetter(*static_axes) if static_axes else lambda _: ()
    rank, wanted = len(shape), static_extents(shape)

    def check(value: Any) -> Array:
        if type(value) is not np.ndarray or (value.dtype is not dtype and not slot.vector):
            value = as_array(value, slot)
        if not is_pointer and (value.ndim != rank or static_extents(value.shape) != wanted):
            raise Mismatch(shape_mismatch(shape, value.shape))
        flags = value.flags
        if flags.aligned and flags.c_contiguous and is_row_major:
            return value
        if is_value:
            return np.array(value, order="C")
        if not flags.aligned:
            raise Mismatch("must be aligned")
        if slot.strides is None:
            raise Mismatch(f"must be C-contiguous, but has strides {value.strides}")
        check_strides(value, slot.strides)
        return value

    return check


def shape_mismatch(wanted: tuple[int | None, ...], given: tuple[int, ...]) -> str:
    return f"must have shape {str(wanted).replace('None', '?')}, not {given}"


def check_strides(array: Array, wanted: tuple[int | None, ...]) -> None:
    size = array.itemsize
    for extent, given, stride in zip(array.shape, array.strides, wanted, strict=True):
        is_wrong = given % size if stride is None else given != stride * size
        if is_wrong and extent > 1 and array.size:
            spelled = ", ".join(f"{size}*?" if x is None else str(x * size) for x in wanted)
            raise Mismatch(f"must have strides ({spelled}) in bytes, not {array.strides}")


def stage_vectors(value: object, slot: Slot) -> tuple[Array, Array]:
    """Copy an array whose last dimensions are vectors to aligned and padded elements.

    Returns the elements, and a view of them that has the shape of `value`.
    """
    array, wanted = as_array(value, slot), (*slot.shape, *slot.vector)
    if array.ndim != len(wanted) or any(
        n not in (None, given) for n, given in zip(wanted, array.shape, strict=True)
    ):
        raise Mismatch(shape_mismatch(wanted, array.shape))
    elements = new_vectors(array.shape[: len(slot.shape)], slot)
    view = unpack_vectors(elements, slot)
    view[...] = array
    return elements, view


def new_vectors(shape: tuple[int, ...], slot: Slot) -> Array:
    """Return zeroed elements for vectors, aligned for those and to a cache line."""
    alignment = max(LARGE_ALIGNMENT, slot.padded_vector[-1] * slot.element.itemsize)
    raw = np.zeros(math.prod(shape) * slot.dtype.itemsize + alignment, np.uint8)
    return np.ndarray(shape, slot.dtype, raw, -address_of(raw) % alignment)


def unpack_vectors(packed: Array, slot: Slot) -> Array:
    """View an array of vector elements as an array of their elements."""
    elements = packed[..., np.newaxis].view(slot.element)
    return elements.reshape(*packed.shape, *slot.padded_vector)[..., : slot.vector[-1]]
