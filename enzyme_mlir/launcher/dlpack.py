"""Reading and making DLPack capsules."""

from __future__ import annotations

import ctypes
from types import SimpleNamespace
from typing import Any

import numpy as np

from enzyme_mlir.runtime.arguments import Mismatch

CUDA, _ = ON_GPU = (2, 13)
"""The device types `kDLCUDA` and `kDLCUDAManaged`."""

_BFLOAT = 4
_KINDS = {0: "int", 1: "uint", 2: "float", _BFLOAT: "bfloat", 5: "complex", 6: "bool"}
_READ_ONLY = 1
_API = ctypes.pythonapi
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", _API))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", _API)
)


class Tensor(ctypes.Structure):
    """`DLTensor`."""

    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )

    @property
    def dtype_name(self) -> str:
        kind = _KINDS.get(self.code, "unknown")
        name = kind if kind == "bool" else f"{kind}{self.bits}"
        return name if self.lanes == 1 else f"{name}x{self.lanes}"


class _Versioned(ctypes.Structure):
    """`DLManagedTensorVersioned`. The older `DLManagedTensor` begins with its tensor."""

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", Tensor),
    )


def request(value: Any, stream: int) -> object:
    """Return a capsule of `value`, whose owner orders `stream` after its own work on it."""
    try:
        try:
            return value.__dlpack__(stream=stream, max_version=(1, 0), copy=False)
        except TypeError:  # The protocol's way to find a producer from before version 1.
            return value.__dlpack__(stream=stream)
    except (BufferError, RuntimeError) as error:
        raise Mismatch(f"cannot be exported through DLPack: {error}") from None


def borrow(capsule: object) -> tuple[Tensor, bool | None]:
    """Return the tensor, which the capsule still owns, and whether it is writable, if it says."""
    name = _capsule_name(capsule)
    if name == b"dltensor":
        return Tensor.from_address(_capsule_pointer(capsule, name)), None
    managed = _Versioned.from_address(_capsule_pointer(capsule, b"dltensor_versioned"))
    if managed.major != 1:
        raise Mismatch(f"uses DLPack {managed.major}, and only version 1 is known")
    return managed.tensor, not managed.flags & _READ_ONLY


def lend(
    owner: object, address: int, shape: tuple[int, ...], dtype: np.dtype[Any], ordinal: int
) -> object:
    """Return a capsule of a row-major array on a GPU, which keeps `owner` alive.

    NumPy makes it, without touching the memory, since its deleter may run on any thread and while
    Python shuts down. It is of the kind without a version, which every consumer takes.
    """
    is_bfloat = dtype.name == "bfloat16"
    typestr = "u2" if is_bfloat else dtype.str
    interface = {"version": 3, "data": (address, False), "shape": shape, "typestr": typestr}
    capsule = np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner)).__dlpack__()
    tensor, _ = borrow(capsule)
    tensor.device_type, tensor.device_id = CUDA, ordinal
    tensor.data = 0 if 0 in shape else address
    tensor.code = _BFLOAT if is_bfloat else tensor.code
    return capsule
