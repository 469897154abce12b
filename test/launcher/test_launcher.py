"""Calls through the launcher, on the mock driver."""

import ctypes
import gc
import signal
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import ml_dtypes
import mock_driver
import numpy as np
import pytest
from cuda_support import plan_of, random
from emulator import Emulator
from sample_program import SAMPLE, SOURCE

import enzyme_mlir
from enzyme_mlir import Error, launcher
from enzyme_mlir.launcher import dlpack, driver


def foreign(array, **changes):
    """Another library's view of `array`."""
    interface = {**array.__cuda_array_interface__, **changes}
    return SimpleNamespace(__cuda_array_interface__=interface, owner=array)


class Exported:
    """A device array behind DLPack. NumPy makes the capsule: the mock's memory is the host's."""

    def __init__(self, array, view=np.s_[:], versioned=True):
        address = array.__cuda_array_interface__["data"][0]
        self.array = np.ctypeslib.as_array((ctypes.c_double * array.shape[0]).from_address(address))
        self.owner, self.view, self.versioned, self.streams = array, view, versioned, []

    def __dlpack_device__(self):
        return dlpack.CUDA, 0

    def __dlpack__(self, stream, **options):
        if options and not self.versioned:
            raise TypeError("unexpected keyword")
        self.streams.append(stream)
        return self.array[self.view].__dlpack__(**options)


def test_numpy_arrays_are_copied_both_ways(mock):
    x, whole = random(300)[::-1], np.zeros(600)
    old, count = enzyme_mlir.compile(SOURCE, target="cuda")["main"](x, whole[::2], 3)
    np.testing.assert_array_equal(old, x)
    np.testing.assert_allclose(whole.reshape(-1, 2).T, [3 * x + 1, 0 * x])
    assert (type(count), count) == (int, 300)
    assert mock.calls[mock.calls.index("cuStreamSynchronize") + 1] == "cuCtxPopCurrent"


def test_device_arrays_are_not_copied_and_their_streams_come_first(mock, program):
    x, y = program.to_device(random(10)), program.to_device(np.zeros(5))
    mock.calls.clear()
    old, _ = program["main"](foreign(x, shape=(5,), strides=(16,), stream=0xAB), y, 2.0)
    assert "cuMemcpyHtoD" not in mock.calls[: mock.calls.index("cuLaunchKernel")]
    assert mock.waits == [(mock_driver.LEGACY_STREAM, 0xAB)]
    assert mock.calls.index("cuStreamWaitEvent") < mock.calls.index("cuLaunchKernel")
    assert isinstance(old, launcher.DeviceArray)
    np.testing.assert_array_equal(old.numpy(), random(10)[::2])
    np.testing.assert_allclose(y.numpy(), 2 * random(10)[::2] + 1)


@pytest.mark.parametrize("versioned", [True, False])
def test_dlpack(program, versioned):
    x = Exported(program.to_device(random(10)), np.s_[1::3], versioned)
    y = Exported(program.to_device(np.zeros(3)), versioned=versioned)
    interface = y.owner.__cuda_array_interface__
    if not versioned:
        with pytest.raises(Error, match=r"argument 1 .* is read-only"):
            program["main"](x.owner, y, 2.0)
    y.__cuda_array_interface__ = {**interface, "data": (interface["data"][0], True)}
    with pytest.raises(Error, match=r"argument 1 .* is read-only"):
        program["main"](x.owner, y, 2.0)
    y.__cuda_array_interface__, y.streams = interface, []
    program["main"](x, y, 2.0)
    np.testing.assert_allclose(y.owner.numpy(), 2 * random(10)[1::3] + 1)
    assert x.streams == y.streams == [mock_driver.LEGACY_STREAM]


def test_device_arrays_may_interleave_but_not_overlap_themselves(mock):
    view = "memref<2x2xf64, strided<[?, ?], offset: ?>>"
    lowered, plan = plan_of(f"""func.func @main(%from: {view}, %to: {view}) {{
      memref.copy %from, %to : {view} to {view}
      return
    }}""")
    mock.memory = mock.devices[plan.ptx] = Emulator(lowered, memory=1 << 26)
    program = launcher.Program(plan)
    both = program.to_device(np.arange(8.0))
    start, _ = both.__cuda_array_interface__["data"]
    even, odd = (
        foreign(both, shape=(2, 2), strides=(32, 16), data=(start + k, False)) for k in (0, 8)
    )
    program["main"](even, odd)
    assert both.numpy().tolist() == [0, 0, 2, 2, 4, 4, 6, 6]
    with pytest.raises(Error, match=r"argument 1 .* overlaps itself"):
        program["main"](np.ones((2, 2)), foreign(both, shape=(2, 2), strides=(8, 8)))


def on_host(capsule):
    """Have NumPy consume a capsule, as it can when the memory is the mock's."""
    dlpack.borrow(capsule)[0].device_type = 1
    return np.from_dlpack(SimpleNamespace(__dlpack__=lambda **_: capsule))


def test_results_are_exported_through_dlpack(mock, program):
    result, _ = program["main"](program.to_device(random(6)), np.zeros(6), 1.0)
    assert result.__dlpack_device__() == (2, 0)
    capsule = result.__dlpack__(stream=0xAB, max_version=(1, 0), dl_device=(2, 0))
    assert dlpack.borrow(capsule)[0].device_type == 2
    shared, copied = on_host(capsule), on_host(result.__dlpack__(copy=True))
    assert shared.ctypes.data == result.__cuda_array_interface__["data"][0] != copied.ctypes.data
    with pytest.raises(BufferError, match="only to its own GPU"):
        result.__dlpack__(dl_device=(1, 0))
    del result, capsule
    np.testing.assert_array_equal([shared, copied], [random(6)] * 2)
    mock.calls.clear()
    del shared
    assert mock.calls.index("cuCtxSynchronize") < mock.calls.index("cuMemFreeAsync")
    for array in (np.ones((2, 3), ml_dtypes.bfloat16), np.ones(0, bool), np.ones((), "c8")):
        capsule = program.to_device(array).__dlpack__()
        tensor, _ = dlpack.borrow(capsule)
        assert (tensor.dtype_name, *tensor.shape[: tensor.ndim]) == (array.dtype.name, *array.shape)
        assert (tensor.data == 0) == (array.size == 0)


def test_calls_from_several_threads_leave_memory_flat(mock, program):
    def work(scale):
        x = program.to_device(random(3))
        for turn in range(10):
            y = np.zeros(3)
            old, _ = program["main"](foreign(x, stream=9) if turn % 2 else random(3), y, scale)
            np.testing.assert_array_equal(old.numpy() if turn % 2 else old, random(3))
            np.testing.assert_allclose(y, scale * random(3) + 1)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, [1.0, 2.0, 3.0, 4.0]))
    assert not mock.memory.buffers
    assert mock.calls.count("cuModuleLoadData") == mock.calls.count("cuMemPoolCreate") == 1


def test_what_the_pool_keeps_is_available(mock):
    mock.kept, gpu = 1 << 25, driver.Gpu(plan_of(SOURCE)[1].ptx, 0)
    with gpu.working():
        assert gpu.available() == 1 << 26


def test_arguments_that_do_not_fit_are_refused(mock, program):
    x, y, host = program.to_device(random(4)), program.to_device(np.zeros(4)), np.zeros(4)
    address, frozen = y.__cuda_array_interface__["data"][0], Exported(y)
    frozen.array.flags.writeable = False
    for wrong, message in [
        (x, "overlaps argument 0"),
        (frozen, "is read-only"),
        (foreign(y, data=(address, True)), "is read-only"),
        (foreign(y, typestr="<f4"), "must have dtype float64, not float32"),
        (foreign(y, shape=(2, 2)), r"must have shape \(\?,\), not \(2, 2\)"),
        (foreign(y, shape=(2,), strides=(16,)), r"must have strides \(1,\)"),
        (foreign(y, strides=(-8,)), "must not have a negative stride"),
        (foreign(y, data=(address + 4, False)), "must be aligned"),
        (foreign(y, data=(host.ctypes.data, False)), "is not in the memory of GPU 0"),
        (foreign(y, stream=0), "names stream 0"),
        (foreign(y, data=None), "has a malformed"),
        (foreign(y, strides=(8, 8)), "has a malformed"),
        (np.lib.stride_tricks.as_strided(host, strides=(0,)), "overlaps itself"),
        ([1.0], "must be a NumPy array"),
    ]:
        with pytest.raises(Error, match=rf"argument 1 of @main \(memref<\?xf64>\) {message}"):
            program["main"](x, wrong, 1.0)
    with pytest.raises(Error, match="overlaps argument 0"):
        program["main"](host, host, 1.0)
    with pytest.raises(Error, match="takes 3 arguments, but got 1"):
        program["main"](x)
    assert "cuLaunchKernel" not in mock.calls


def test_every_status_is_checked(mock):
    def call():
        driver._open.cache_clear()
        program = launcher.Program(plan_of(SOURCE)[1])
        program["main"](foreign(program.to_device(random(3)), stream=7), np.zeros(3), 1.0)

    call()
    names = set(mock.calls) - {"cuModuleUnload", "cuCtxSynchronize"}  # Finalizers cannot raise.
    assert len(names) > 20
    for name in names:
        mock.failures = {name: mock_driver.UNKNOWN}
        with pytest.raises(Error, match=f"{name} gave CUDA_ERROR_UNKNOWN"):
            call()
    gc.collect()
    # What a failed pop or free left behind is not the launcher's to clear.
    mock.depths.clear()
    mock.events.clear()
    mock.memory.buffers.clear()


@pytest.mark.parametrize(
    ("name", "status", "message"),
    [
        ("cuInit", mock_driver.NO_DEVICE, "there is no CUDA device"),
        (
            "cuMemAllocFromPoolAsync",
            mock_driver.OUT_OF_MEMORY,
            "24 bytes: the GPU is out of memory",
        ),
        ("cuStreamSynchronize", mock_driver.ILLEGAL_ADDRESS, "reached outside its buffers"),
    ],
)
def test_failures_have_plain_messages(mock, program, name, status, message):
    mock.failures[name] = status
    with pytest.raises(Error, match=message):
        program["main"](random(3), np.zeros(3), 1.0)


@pytest.mark.parametrize("is_on_device", [False, True])
def test_an_interrupt_ends_a_wait_and_frees_memory(mock, program, monkeypatch, is_on_device):
    def launch(*_):
        mock.failures["cuStreamQuery"] = mock_driver.NOT_READY
        mock.calls.clear()

    x = program.to_device(random(3)) if is_on_device else random(3)
    argument, before = weakref.ref(x), len(mock.memory.buffers)
    with monkeypatch.context() as patch:
        patch.setattr(mock.memory, "launch", launch)
        patch.setattr(driver.time, "sleep", lambda _: signal.raise_signal(signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            program["main"](x, np.zeros(3), 1.0)
    assert {"cuStreamSynchronize", "cuMemcpyDtoH"}.isdisjoint(mock.calls)
    assert len(mock.memory.buffers) == before
    del x
    gc.collect()
    assert argument() is not None, "the kernel may still read it"
    mock.failures.clear()
    assert program["main"](random(3), np.zeros(3), 1.0)[1] == 3
    gc.collect()
    assert argument() is None


def test_a_missing_or_old_device_is_named(mock, program):
    with pytest.raises(Error, match="there is no CUDA device 3: the driver sees 1"):
        launcher.load(SAMPLE, device=3)["main"]([1.0], [1.0])
    for attribute, value, message in [
        (mock_driver.HAS_POOLS, 0, "has no stream-ordered memory pools"),
        (mock_driver.CAPABILITY, 7, r"compute capability 7\.x"),
    ]:
        mock.attributes[attribute] = value
        with pytest.raises(Error, match=message):
            program["main"](random(3), np.zeros(3), 1.0)
