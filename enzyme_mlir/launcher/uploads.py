"""Bringing NumPy arrays to the device, and back."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from enzyme_mlir.launcher import arrays
from enzyme_mlir.launcher.arrays import View
from enzyme_mlir.launcher.device import Device
from enzyme_mlir.launcher.execute import Execution
from enzyme_mlir.runtime.arguments import Array
from enzyme_mlir.runtime.signature import Slot


@dataclass(frozen=True)
class Upload:
    """A host array, and its copy on the device in the layout that its type demands."""

    array: Array
    view: View

    @staticmethod
    def of(array: Array, slot: Slot, execution: Execution, device: Device) -> Upload:
        strides = strides_for(array.shape, slot)
        address = execution.allocate(arrays.span(array.shape, strides) * array.itemsize)
        upload = Upload(array, View(address, array.shape, strides, array.dtype.name))
        image, elements = upload._image()
        if elements is not array:
            elements[...] = array
        device.upload(address, image)
        return upload

    def download(self, device: Device) -> None:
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


def strides_for(shape: tuple[int, ...], slot: Slot) -> tuple[int, ...]:
    """Choose the strides that the type leaves open: the last axis gets the least."""
    if slot.strides is None:
        return arrays.row_major(shape)
    strides = [stride or 0 for stride in slot.strides]
    for axis, stride in reversed(list(enumerate(slot.strides))):
        if stride is None:
            strides[axis] = arrays.span(shape, strides)
    return tuple(strides)
