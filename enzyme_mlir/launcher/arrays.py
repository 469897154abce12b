"""Arrays in device memory: our own, and views of those of other libraries."""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from enzyme_mlir.errors import Error
from enzyme_mlir.launcher import dlpack
from enzyme_mlir.launcher.driver import STREAM, Gpu
from enzyme_mlir.runtime.arguments import Array, Mismatch


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Return how many elements lie from the first element of an array to its last."""
    return 0 if 0 in shape else 1 + sum((n - 1) * x for n, x in zip(shape, strides, strict=True))


@dataclass
class _Allocation:
    device: Gpu
    address: int
    is_lent: bool = False

    def free(self) -> None:
        # After a fault the context is lost with all its memory, and the faulting call has said so.
        with suppress(Error), self.device.working():
            if self.is_lent:  # The pool would reuse it while another library's stream still does.
                self.device.wait_for_all()
            self.device.free(self.address)


class DeviceArray:
    """A row-major array on the GPU. Its contents are complete, so no stream need wait for them."""

    def __init__(
        self, device: Gpu, address: int, shape: Sequence[int], dtype: np.dtype[Any]
    ) -> None:
        self.shape, self.dtype = tuple(shape), dtype
        self._memory = _Allocation(device, address)
        weakref.finalize(self, self._memory.free).atexit = False

    def __repr__(self) -> str:
        return f"<enzyme_mlir device array of {self.dtype} with shape {self.shape}>"

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        self._memory.is_lent = True
        return {
            "version": 3,
            "data": (0 if 0 in self.shape else self._memory.address, False),
            "shape": self.shape,
            "typestr": self.dtype.str,
            "strides": None,
            "stream": None,
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self._memory.device.ordinal

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        if dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("a device array is exported only to its own GPU; use its numpy()")
        lent = self._copy() if copy else self
        memory = lent._memory
        memory.is_lent = True
        return dlpack.lend(lent, memory.address, self.shape, self.dtype, memory.device.ordinal)

    def numpy(self) -> Array:
        """Copy it to the host."""
        array, device = np.empty(self.shape, self.dtype), self._memory.device
        with device.working():
            device.download(array, self._memory.address)
        return array

    def _copy(self) -> DeviceArray:
        device, size = self._memory.device, max(math.prod(self.shape) * self.dtype.itemsize, 1)
        with device.working():
            copy = DeviceArray(device, device.allocate(size), self.shape, self.dtype)
            device.copy(copy._memory.address, self._memory.address, size)
        return copy


@dataclass(frozen=True)
class View:
    """Where an array lies on the device."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In elements."""
    dtype: str
    writable: bool = True
    stream: int | None = None
    """A stream that may still have work on it."""
    owner: object = None


def view_of(value: Any) -> View | None:
    """Describe `value` if it is a device array."""
    if isinstance(value, (np.ndarray, np.generic)):
        return None
    if isinstance(value, DeviceArray):
        address, shape = value._memory.address, value.shape
        return View(address, shape, row_major(shape), _name(value.dtype), owner=value)
    # DLPack comes first: PyTorch's `__cuda_array_interface__` names no stream.
    if hasattr(value, "__dlpack_device__"):
        return _from_dlpack(value) if value.__dlpack_device__()[0] in dlpack.ON_GPU else None
    interface = getattr(value, "__cuda_array_interface__", None)
    return None if interface is None else _from_interface(interface, value)


def _from_dlpack(value: Any) -> View:
    capsule = dlpack.request(value, STREAM)
    tensor, writable = dlpack.borrow(capsule)
    shape = tuple(tensor.shape[: tensor.ndim])
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else row_major(shape)
    address = tensor.data + tensor.byte_offset
    # JAX's arrays are immutable, and come in a capsule of the kind that cannot say so.
    answers = {writable, _is_writable_by_interface(value)} - {None}
    return View(address, shape, strides, tensor.dtype_name, answers == {True}, owner=capsule)


def _is_writable_by_interface(value: Any) -> bool | None:
    try:
        return not value.__cuda_array_interface__["data"][1]
    except (AttributeError, LookupError, RuntimeError, TypeError):  # As for a dtype that it lacks.
        return None


def _from_interface(interface: Any, owner: object) -> View:
    try:
        address, read_only = interface["data"]
        shape, dtype = tuple(map(int, interface["shape"])), np.dtype(interface["typestr"])
        given, stream = interface.get("strides"), interface.get("stream")
        in_bytes = given and [int(x) for x, _ in zip(given, shape, strict=True)]
        address, stream = int(address or 0), None if stream is None else int(stream)
    except (LookupError, TypeError, ValueError):
        raise Mismatch("has a malformed __cuda_array_interface__") from None
    if interface.get("mask") is not None:
        raise Mismatch("must not be masked")
    if stream == 0:
        raise Mismatch("names stream 0, which __cuda_array_interface__ forbids")
    if in_bytes is not None and any(stride % dtype.itemsize for stride in in_bytes):
        raise Mismatch("must be aligned")
    strides = [x // dtype.itemsize for x in in_bytes] if in_bytes else row_major(shape)
    return View(address, shape, tuple(strides), _name(dtype), not read_only, stream, owner)


def _name(dtype: np.dtype[Any]) -> str:
    """`__cuda_array_interface__` has no name for bfloat16, and gives it as two raw bytes."""
    return "bfloat16" if dtype == "V2" else dtype.name if dtype.isnative else dtype.str
