"""A GPU, through the CUDA driver API. Every status is checked."""

from __future__ import annotations

import ctypes
import threading
import time
import weakref
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from enzyme_mlir.errors import Error
from enzyme_mlir.runtime.arguments import Array, address_of

STREAM = 1
"""CUDA's legacy default stream, as both exchange protocols and the driver number it."""

_BLOCKS_PER_MULTIPROCESSOR = 32
_KEPT_BYTES = 1 << 30
"""How much freed memory stays in the pool between calls."""

_SPIN_SECONDS = 0.01
_LONGEST_NAP_SECONDS = 0.05

_OPENING = threading.Lock()
_in_use: dict[object, tuple[Gpu, object]] = {}
"""The code and the arguments of each call that is ending, until its kernels have ended too."""

_ADVICE = {
    "CUDA_ERROR_NO_DEVICE": "there is no CUDA device",
    "CUDA_ERROR_STUB_LIBRARY": "there is no NVIDIA driver, only a stub of its library",
    "CUDA_ERROR_OUT_OF_MEMORY": "the GPU is out of memory",
    "CUDA_ERROR_UNSUPPORTED_PTX_VERSION": "the NVIDIA driver is too old for this program",
    "CUDA_ERROR_ILLEGAL_ADDRESS": "a kernel reached outside its buffers, and CUDA is unusable now",
}


@cache
def bindings() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError:
        raise Error("running on a GPU needs the package cuda-bindings") from None
    return driver


def call(name: str, *arguments: object) -> Any:
    """Call the driver's function `name`, and return its first result if it has any."""
    try:
        status, *results = getattr(bindings(), name)(*arguments)
    except RuntimeError as error:  # How the bindings say that a library or function is missing.
        problem = (
            "there is no NVIDIA driver" if name == "cuInit" else "the NVIDIA driver is too old"
        )
        raise Error(f"{problem}: {error}") from None
    _check(name, status)
    return results[0] if results else None


def _check(name: str, status: Any) -> None:
    if status:
        raise Error(f"{_ADVICE.get(status.name, 'CUDA failed')}: {name} gave {status.name}")


def _poll() -> None:
    """Wait for the stream. Python could run no signal handler during a wait in the driver."""
    cuda, start = bindings(), time.monotonic()
    while (status := cuda.cuStreamQuery(STREAM)[0]) == cuda.CUresult.CUDA_ERROR_NOT_READY:
        if (waited := time.monotonic() - start) > _SPIN_SECONDS:
            time.sleep(min(waited / 100, _LONGEST_NAP_SECONDS))
    _check("cuStreamQuery", status)


@contextmanager
def _current(context: object) -> Iterator[None]:
    call("cuCtxPushCurrent", context)
    try:
        yield
    finally:
        call("cuCtxPopCurrent")


def _attribute(device: object, name: str) -> int:
    attribute = getattr(bindings().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return call("cuDeviceGetAttribute", attribute, device)


@cache
def _open(ordinal: int) -> tuple[object, object, int]:
    """Return the context that other libraries use too, a memory pool, and the multiprocessors."""
    cuda = bindings()
    call("cuInit", 0)
    count = call("cuDeviceGetCount")
    if not 0 <= ordinal < count:
        raise Error(f"there is no CUDA device {ordinal}: the driver sees {count}")
    device = call("cuDeviceGet", ordinal)
    if (major := _attribute(device, "COMPUTE_CAPABILITY_MAJOR")) < 8:
        raise Error(f"GPU {ordinal} has compute capability {major}.x, and 8.0 is the least")
    if not _attribute(device, "MEMORY_POOLS_SUPPORTED"):
        raise Error(f"the driver of GPU {ordinal} has no stream-ordered memory pools")
    context = call("cuDevicePrimaryCtxRetain", device)
    properties = cuda.CUmemPoolProps()
    properties.allocType = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = ordinal
    with _current(context):
        pool = call("cuMemPoolCreate", properties)
        threshold = cuda.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        call("cuMemPoolSetAttribute", pool, threshold, cuda.cuuint64_t(_KEPT_BYTES))
    return context, pool, _attribute(device, "MULTIPROCESSOR_COUNT")


def _unload(context: object, module: object) -> None:
    with suppress(Error), _current(context):
        call("cuModuleUnload", module)


class Gpu:
    """One program's code on one GPU. All work goes to `STREAM`, so it takes effect in order."""

    def __init__(self, ptx: str, ordinal: int) -> None:
        self.ordinal = ordinal
        with _OPENING:
            self._context, self._pool, multiprocessors = _open(ordinal)
        self.max_blocks = _BLOCKS_PER_MULTIPROCESSOR * multiprocessors
        """A grid of this many blocks keeps the GPU busy."""
        self._kernels: dict[str, object] = {}
        with _current(self._context):
            self._module = call("cuModuleLoadData", ptx.encode() + b"\0")
        weakref.finalize(self, _unload, self._context, self._module).atexit = False

    @contextmanager
    def working(self, *used: object) -> Iterator[None]:
        """Surround all other calls. The GPU has finished them when this ends.

        An interrupt ends it at once, and what the calls `used` lives until they have finished.
        """
        with _current(self._context):
            try:
                yield
            except Error:
                self._finish(used)
                raise
            except BaseException:
                _in_use[object()] = self, used
                raise
            self._finish(used)

    def _finish(self, used: object) -> None:
        _in_use[object()] = self, used
        earlier = [key for key, (gpu, _) in _in_use.copy().items() if gpu.ordinal == self.ordinal]
        _poll()
        # This returns at once, and has the pool give back what it should not keep.
        call("cuStreamSynchronize", STREAM)
        for key in earlier:
            _in_use.pop(key, None)

    def wait_for(self, streams: Collection[int]) -> None:
        """Order what follows after the work that these streams have now."""
        for stream in set(streams) - {STREAM}:
            event = call("cuEventCreate", bindings().CUevent_flags.CU_EVENT_DISABLE_TIMING)
            try:
                call("cuEventRecord", event, stream)
                call("cuStreamWaitEvent", STREAM, event, 0)
            finally:
                call("cuEventDestroy", event)

    def wait_for_all(self) -> None:
        """Wait for the work of every stream, other libraries' too."""
        _poll()
        call("cuCtxSynchronize")

    def holds(self, address: int) -> bool:
        cuda = bindings()
        attribute = cuda.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        status, ordinal = cuda.cuPointerGetAttribute(attribute, address)
        if status and status != cuda.CUresult.CUDA_ERROR_INVALID_VALUE:
            raise Error(f"CUDA failed: cuPointerGetAttribute gave {status.name}")
        return not status and ordinal == self.ordinal

    def available(self) -> int:
        """Return the bytes that are free. The driver counts as taken what the pool keeps for us."""
        kinds = bindings().CUmemPool_attribute
        names = kinds.CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, kinds.CU_MEMPOOL_ATTR_USED_MEM_CURRENT
        reserved, used = (int(call("cuMemPoolGetAttribute", self._pool, name)) for name in names)
        return call("cuMemGetInfo") + reserved - used

    def allocate(self, size: int) -> int:
        try:
            return int(call("cuMemAllocFromPoolAsync", min(size, 1 << 62), self._pool, STREAM))
        except Error as error:
            raise Error(f"cannot allocate {size} bytes: {error.message}") from None

    def free(self, address: int) -> None:
        call("cuMemFreeAsync", address, STREAM)

    def upload(self, address: int, source: Array) -> None:
        if source.nbytes:
            _poll()
            call("cuMemcpyHtoD", address, address_of(source), source.nbytes)

    def download(self, target: Array, address: int) -> None:
        if target.nbytes:
            _poll()
            call("cuMemcpyDtoH", address_of(target), address, target.nbytes)

    def copy(self, target: int, source: int, size: int) -> None:
        call("cuMemcpyDtoDAsync", target, source, size, STREAM)

    def locate(self, symbol: str) -> int:
        return int(call("cuModuleGetGlobal", self._module, symbol.encode()))

    def launch(self, kernel: str, blocks: int, threads: int, words: Sequence[int]) -> None:
        if kernel not in self._kernels:
            self._kernels[kernel] = call("cuModuleGetFunction", self._module, kernel.encode())
        values = (ctypes.c_int64 * len(words))(*words)
        first = ctypes.addressof(values)
        pointers = (ctypes.c_uint64 * len(words))(*range(first, first + 8 * len(words), 8))
        grid = (blocks, 1, 1, threads, 1, 1)
        parameters = ctypes.addressof(pointers)
        call("cuLaunchKernel", self._kernels[kernel], *grid, 0, STREAM, parameters, 0)
