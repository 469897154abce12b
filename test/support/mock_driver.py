"""A `libcuda.so.1` that the real `cuda-bindings` loads, with the emulated grid behind it.

So the launcher's calls go through the bindings' own argument handling, and arrive as C arguments.
"""

import ctypes
import itertools
import shutil
import subprocess
import tempfile
import threading
import traceback
from collections import Counter
from functools import cache
from pathlib import Path

import pytest

from enzyme_mlir import Error

SUCCESS, INVALID_VALUE, OUT_OF_MEMORY, NO_DEVICE, INVALID_CONTEXT = 0, 1, 2, 100, 201
NOT_READY, ILLEGAL_ADDRESS, UNKNOWN = 600, 700, 999
LEGACY_STREAM, CONTEXT, POOL = 1, 0xC0, 0xB0
_MULTIPROCESSORS, CAPABILITY, HAS_POOLS = 16, 75, 115

_SOURCE = """
void *(*resolve)(const char *);
int cuGetProcAddress_v2(const char *name, void **function, int version, long flags, void *status) {
  *function = resolve(name);
  return 0;
}
"""
_WITHOUT_CONTEXT = ("cuInit", "cuDevice", "cuCtxPush")
_Entry = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_uint64] * 11)


def _put(address, value, kind=ctypes.c_uint64):
    kind.from_address(address).value = value


def _get(address, kind=ctypes.c_int64):
    return kind.from_address(address).value


def _int(word):
    """A C `int` fills only the lower half of its register."""
    return word & 0xFFFFFFFF


class Driver:
    """The state of the mock. Each `cu…` method is the driver's function of that name."""

    current = None

    def __init__(self):
        self.devices = {}
        """For each PTX that may be loaded, what runs its kernels."""
        self.memory = None
        """What allocates: an emulator. Any will do, since addresses are the host's."""
        self.calls, self.failures, self.waits = [], {}, []
        self.attributes = {_MULTIPROCESSORS: 1, CAPABILITY: 9, HAS_POOLS: 1}
        self.depths = Counter()
        """How many times each thread has pushed the context."""
        self.events = set()
        self.kept = 0
        """The free bytes that the pool holds on to."""
        self._stream, self._numbers = threading.Lock(), itertools.count(1)
        self._handles = {}

    def dispatch(self, name, words):
        self.calls.append(name)
        if name in self.failures:
            return self.failures[name]
        if not self.depths[threading.get_ident()] and not name.startswith(_WITHOUT_CONTEXT):
            return INVALID_CONTEXT
        method = getattr(self, name)
        try:
            return method(*words[: method.__code__.co_argcount - 1]) or SUCCESS
        except Exception:  # An exception cannot cross the C frames.
            traceback.print_exc()
            return UNKNOWN

    def _handle(self, address, value):
        _put(address, number := next(self._numbers))
        self._handles[number] = value

    def cuInit(self, flags):
        assert _int(flags) == 0

    def cuDeviceGetCount(self, count):
        _put(count, 1, ctypes.c_int)

    def cuDeviceGet(self, device, ordinal):
        _put(device, _int(ordinal), ctypes.c_int)

    def cuDeviceGetName(self, name):
        ctypes.memmove(name, b"Mock GPU\0", 9)

    def cuDeviceGetAttribute(self, value, attribute):
        _put(value, self.attributes[_int(attribute)], ctypes.c_int)

    def cuDevicePrimaryCtxRetain(self, context):
        _put(context, CONTEXT)

    def cuCtxPushCurrent(self, context):
        assert context == CONTEXT
        self.depths[threading.get_ident()] += 1

    def cuCtxPopCurrent(self):
        self.depths[threading.get_ident()] -= 1

    def cuMemPoolCreate(self, pool, properties):
        pinned, no_handles, on_device, first = 1, 0, 1, 0
        assert [*(ctypes.c_int * 4).from_address(properties)] == [
            pinned,
            no_handles,
            on_device,
            first,
        ]
        _put(pool, POOL)

    def cuMemPoolSetAttribute(self, pool, attribute, value):
        assert (pool, _int(attribute), _get(value)) == (POOL, 4, 1 << 30)

    def cuMemPoolGetAttribute(self, pool, attribute, value):
        assert pool == POOL
        used = sum(x.size for x in list(self.memory.buffers.values()))
        _put(value, {5: used + self.kept, 7: used}[_int(attribute)])

    def cuModuleLoadData(self, module, image):
        self._handle(module, ctypes.string_at(image).decode())

    def cuModuleUnload(self):
        """A module of an earlier test may be unloaded at any time."""

    def cuModuleGetFunction(self, function, module, name):
        ptx, name = self._handles[module], ctypes.string_at(name).decode()
        parameters = ptx.split(f".visible .entry {name}(")[1].split(")")[0].split(",")
        assert all(".u64" in x or ".b64" in x for x in parameters)
        self._handle(function, (self.devices[ptx], name, len(parameters)))

    def cuModuleGetGlobal(self, address, size, module, name):
        ptx, name = self._handles[module], ctypes.string_at(name).decode()
        assert any(x.startswith(".visible .global") and name in x for x in ptx.splitlines())
        _put(address, self.devices[ptx].locate(name))

    def cuLaunchKernel(self, function, gx, gy, gz, bx, by, bz, shared, stream, parameters, extra):
        assert [*map(_int, (gy, gz, by, bz, shared)), stream, extra] == [1, 1, 1, 1, 0, 1, 0]
        device, name, count = self._handles[function]
        words = [_get(_get(parameters + 8 * k)) for k in range(count)]
        with self._stream:
            device.launch(name, _int(gx), _int(bx), words)

    def cuMemGetInfo(self, free):
        _put(free, self.memory.available() - self.kept)

    def cuMemAllocFromPoolAsync(self, address, size, pool, stream):
        assert (pool, stream) == (POOL, LEGACY_STREAM)
        try:
            return _put(address, self.memory.allocate(size))
        except Error:
            return OUT_OF_MEMORY

    def cuMemFreeAsync(self, address):
        if address not in self.memory.buffers:
            return INVALID_VALUE
        return self.memory.free(address)

    def _copy(self, target, source, size, *on_device):
        assert all(self.memory.holds(x) and self.memory.holds(x + size - 1) for x in on_device)
        self.memory.copy(target, source, size)

    def cuMemcpyHtoD(self, target, source, size):
        self._copy(target, source, size, target)

    def cuMemcpyDtoH(self, target, source, size):
        self._copy(target, source, size, source)

    def cuMemcpyDtoDAsync(self, target, source, size):
        self._copy(target, source, size, target, source)

    def cuPointerGetAttribute(self, value, attribute, address):
        assert _int(attribute) == 9
        return _put(value, 0, ctypes.c_int) if self.memory.holds(address) else INVALID_VALUE

    def cuStreamQuery(self, stream):
        assert stream == LEGACY_STREAM

    def cuStreamSynchronize(self, stream):
        assert stream == LEGACY_STREAM

    def cuCtxSynchronize(self):
        """Every call here has finished when it returns."""

    def cuEventCreate(self, event):
        self._handle(event, None)
        self.events.add(_get(event))

    def cuEventRecord(self, event, stream):
        self._handles[event] = stream

    def cuStreamWaitEvent(self, stream, event):
        self.waits.append((stream, self._handles[event]))

    def cuEventDestroy(self, event):
        self.events.remove(event)


@cache
def install():
    """Load the mock, for the rest of this process."""
    pytest.importorskip("cuda.bindings")
    if shutil.which("cc") is None:
        pytest.skip("the mock driver needs a C compiler")
    if "libcuda.so" in Path("/proc/self/maps").read_text():
        pytest.skip("a real driver is loaded already")
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-xc", "-"]
        subprocess.run(
            ["cc", *flags, "-o", f"{folder}/mock.so"], input=_SOURCE, text=True, check=True
        )
        library = ctypes.CDLL(f"{folder}/mock.so")
    entries = {
        name.encode(): _Entry(lambda *words, name=name: Driver.current.dispatch(name, words))
        for name in vars(Driver)
        if name.startswith("cu") and name != "current"
    }
    resolve = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)(
        lambda name: ctypes.cast(entries.get(name), ctypes.c_void_p).value
    )
    ctypes.c_void_p.in_dll(library, "resolve").value = ctypes.cast(resolve, ctypes.c_void_p).value
    return library, entries, resolve
