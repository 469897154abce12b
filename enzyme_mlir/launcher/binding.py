"""Checking the arguments of a call."""

from __future__ import annotations

from typing import Any

import numpy as np

from enzyme_mlir.launcher import arrays, integers
from enzyme_mlir.launcher.arrays import View
from enzyme_mlir.launcher.uploads import strides_for
from enzyme_mlir.runtime import arguments
from enzyme_mlir.runtime.arguments import Array, Mismatch
from enzyme_mlir.runtime.signature import Kind, Slot

Argument = int | View | Array
"""The bits of a scalar, an array on the device, or one that is still on the host."""


def checked(value: Any, slot: Slot, is_written: bool) -> Argument:
    """Return `value` as an argument, or raise `Mismatch`. This needs no device."""
    if slot.kind is Kind.SCALAR:
        return _scalar(value, slot)
    array = arrays.view_of(value) or arguments.as_array(value, slot)
    pairs = zip(slot.shape, array.shape, strict=False)
    if len(array.shape) != len(slot.shape) or any(n not in (None, given) for n, given in pairs):
        raise Mismatch(arguments.shape_mismatch(slot.shape, array.shape))
    if is_written and not (array.writable if isinstance(array, View) else array.flags.writeable):
        raise Mismatch("is read-only, and the function may write to it")
    if isinstance(array, View):
        _check_view(array, slot)
    else:
        _check_layout(array, slot)
    if is_written and arguments.overlaps_itself(_elements(array, slot.element.itemsize)):
        raise Mismatch("overlaps itself, and the function may write to it")
    return array


def _elements(array: View | Array, size: int) -> Array:
    if not isinstance(array, View):
        return array
    # An empty array may have a null address, for which NumPy would allocate.
    return arguments.array_at(array.address or 1, array.shape, array.strides, size)


def _check_layout(array: Array, slot: Slot) -> None:
    """Check that the layout which the type demands can hold a copy of a host array."""
    if slot.strides is None:
        return
    if min(filter(None, slot.strides), default=0) < 0:
        raise Mismatch("cannot be copied to a layout with a negative stride")
    copy = arguments.array_at(1, array.shape, strides_for(array.shape, slot), array.itemsize)
    if arguments.overlaps_itself(copy):
        arguments.check_strides(array, slot.strides)


def _scalar(value: Any, slot: Slot) -> Argument:
    field, dtype = arguments.scalar_encoder(slot)(value), slot.element
    if isinstance(field, int) and dtype.kind in "biu":
        return integers.signed(field, 1 if dtype.kind == "b" else 8 * dtype.itemsize)
    data = field if isinstance(field, bytes) else np.array(field, dtype).tobytes()
    if dtype.kind == "c":
        return np.frombuffer(data, dtype).reshape(())
    return int.from_bytes(data, "little", signed=True)


def _check_view(view: View, slot: Slot) -> None:
    dtype = slot.element
    if view.dtype != dtype.name and not (dtype.kind == "i" and view.dtype == f"u{dtype.name}"):
        raise Mismatch(f"must have dtype {dtype}, not {view.dtype}")
    if 0 in view.shape:
        return
    if view.address % dtype.alignment:
        raise Mismatch("must be aligned")
    wanted = slot.strides or arrays.row_major(view.shape)
    for extent, given, stride in zip(view.shape, view.strides, wanted, strict=True):
        if extent > 1 and given < 0:
            raise Mismatch("must not have a negative stride")
        if extent > 1 and stride not in (None, given):
            spelled = str(tuple(wanted)).replace("None", "?")
            raise Mismatch(f"must have strides {spelled} in elements, not {view.strides}")


def overlap(first: Argument, second: Argument, sizes: tuple[int, int]) -> bool:
    """Whether two arguments, with elements of these sizes, share memory."""
    if isinstance(first, int) or isinstance(second, int) or type(first) is not type(second):
        return False
    return np.shares_memory(_elements(first, sizes[0]), _elements(second, sizes[1]))
