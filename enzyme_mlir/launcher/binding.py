"""Checking the arguments of a call, and bringing those on the host to the device and back."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from enzyme_mlir.launcher import arrays, integers
from enzyme_mlir.launcher.arrays import View
from enzyme_mlir.launcher.driver import Gpu
from enzyme_mlir.launcher.execute import Execution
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
    copy = arguments.array_at(1, array.shape, _strides_for(array.shape, slot), array.itemsize)
    if arguments.overlaps_itself(copy):
        arguments.check_strides(array, slot.strides)


def _scalar(value: Any, slot: Slot) -> Argument:
    """A complex number does not fit a word, so it goes in a buffer."""
    number = arguments.as_scalar(value, slot.element)
    if slot.element.kind == "c":
        return number
    bits = 1 if slot.element.kind == "b" else 8 * number.itemsize
    return integers.signed(int.from_bytes(number.tobytes(), "little"), bits)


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


@dataclass(frozen=True)
class Upload:
    """A host array, and its copy on the device in the layout that its type demands."""

    array: Array
    view: View

    @staticmethod
    def of(array: Array, slot: Slot, execution: Execution) -> Upload:
        strides = _strides_for(array.shape, slot)
        address = execution.allocate(arrays.span(array.shape, strides) * array.itemsize)
        upload = Upload(array, View(address, array.shape, strides, array.dtype.name))
        image, elements = upload._image()
        if elements is not array:
            elements[...] = array
        execution.device.upload(address, image)
        return upload

    def download(self, device: Gpu) -> None:
        image, elements = self._image()
        device.download(image, self.view.address)
        if elements is not self.array:
            self.array[...] = elements

    def _image(self) -> tuple[Array, Array]:
        """Return host memory that is laid out as the copy is, and the array's elements in it."""
        array, strides = self.array, self.view.strides
        if array.flags.c_contiguous and strides == arrays.row_major(array.shape):
            return array, array
        image = np.zeros(arrays.span(array.shape, strides), array.dtype)
        in_bytes = [stride * array.itemsize for stride in strides]
        return image, np.ndarray(array.shape, array.dtype, image, 0, in_bytes)


def _strides_for(shape: tuple[int, ...], slot: Slot) -> tuple[int, ...]:
    """Choose the strides that the type leaves open: the last axis gets the least."""
    if slot.strides is None:
        return arrays.row_major(shape)
    strides = [stride or 0 for stride in slot.strides]
    for axis, stride in reversed(list(enumerate(slot.strides))):
        if stride is None:
            strides[axis] = arrays.span(shape, strides)
    return tuple(strides)
