"""The launcher on the mock driver, saved programs, and the commands."""

import ctypes
import gc
import hashlib
import json
import os
import re
import signal
import subprocess
import sys
import weakref
import zlib
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import mock_driver
import numpy as np
import pytest
from cuda_support import assemble, plan_of, random, with_constants
from emulator import Emulator
from hypothesis import given, settings
from hypothesis import strategies as st

import enzyme_mlir
from benchmarks.gpu import prepare, run
from enzyme_mlir import Error, launcher
from enzyme_mlir.cli import run as run_command
from enzyme_mlir.launcher import archive, dlpack, driver, integers

SAMPLE = Path(__file__).with_name("Inputs") / "version1.cuda"
"""Saved by the first release: `@main(x, dy)` is `dy * 2 * x`, as a batch of any size."""

SOURCE = with_constants("""
memref.global "private" constant @offsets : memref<2xf64> = dense<[0.0, 1.0]>
func.func @main(%x: memref<?xf64, strided<[?], offset: ?>>, %y: memref<?xf64>, %a: f64)
    -> (tensor<?xf64>, index) { %c0 = arith.constant 0 : index %c1 = arith.constant 1 : index
  %n = memref.dim %y, %c0 : memref<?xf64>
  %offsets = memref.get_global @offsets : memref<2xf64>
  %one = memref.load %offsets[%c1] : memref<2xf64>
  %old = tensor.generate %n {
  ^bb0(%i: index):
    %v = memref.load %x[%i] : memref<?xf64, strided<[?], offset: ?>>
    tensor.yield %v : f64
  } : tensor<?xf64>
  scf.parallel (%i) = (%c0) to (%n) step (%c1) {
    %v = memref.load %x[%i] : memref<?xf64, strided<[?], offset: ?>>
    %w = math.fma %a, %v, %one : f64
    memref.store %w, %y[%i] : memref<?xf64>
  }
  return %old, %n : tensor<?xf64>, index
}
""")


@cache
def compiled(source):
    return plan_of(source)


@pytest.fixture
def mock():
    mock_driver.install()
    driver._open.cache_clear()
    state = mock_driver.Driver.current = mock_driver.Driver()
    lowered, plan = compiled(SOURCE)
    state.memory = state.devices[plan.ptx] = Emulator(lowered, memory=1 << 26)
    yield state
    state.failures.clear()
    driver._in_use.clear()
    gc.collect()
    assert not any(state.depths.values())
    assert not state.events
    assert not state.memory.buffers


@pytest.fixture
def program(mock):
    return launcher.Program(compiled(SOURCE)[1])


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
    mock.kept, gpu = 1 << 25, driver.Gpu(compiled(SOURCE)[1].ptx, 0)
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
        program = launcher.Program(compiled(SOURCE)[1])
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


def test_a_saved_program_runs_as_the_compiled_one(program, tmp_path):
    program.save(tmp_path / "saved")
    y = np.zeros(3)
    assert launcher.load(tmp_path / "saved")["main"](random(3), y, 2.0)[1] == 3
    np.testing.assert_allclose(y, 2 * random(3) + 1)
    with pytest.raises(Error, match=r"<string>:\d+:\d+: error: 'memref.load' is out of bounds"):
        launcher.load(tmp_path / "saved")["main"](random(2), y, 2.0)
    assert os.listdir(tmp_path) == ["saved"]
    with pytest.raises(Error, match=r"cannot write '.*missing/saved'"):
        program.save(tmp_path / "missing" / "saved")


def test_a_file_of_version_1_still_runs(mock):
    def launch(kernel, blocks, threads, words):
        x, dy, dx = (
            np.ctypeslib.as_array((ctypes.c_double * words[0]).from_address(address))
            for address in words[4::2]
        )
        dx[:] = dy * 2 * x

    program = launcher.load(SAMPLE)
    assemble(program.text(), "sm_90")
    mock.devices[program.text()] = SimpleNamespace(launch=launch)
    assert program["main"]([1.0, 2.0], [3.0, 5.0]).tolist() == [6.0, 20.0]
    with pytest.raises(Error, match=r"<string>:\d+:\d+: .* differ in their number of elements"):
        program["main"]([1.0, 2.0], [3.0])


def test_arguments_of_the_wrong_type_are_refused():
    for call in (launcher.load, launcher.load(SAMPLE).save):
        with pytest.raises(Error, match="path must be a path, not NoneType"):
            call(None)
    with pytest.raises(Error, match="device must be an int, not str"):
        launcher.load(SAMPLE, device="0")


def test_a_damaged_or_newer_file_is_refused_by_name(tmp_path):
    data, start = SAMPLE.read_bytes(), len(archive.MAGIC)
    other = zlib.compress(b'{"checks": [], "ptx": "", "routines": [{}]}')
    for content, message in [
        (b"", "is not a saved CUDA program"),
        (data[:start], "is damaged"),
        (data[:-1], "is damaged"),
        (data[:-9] + bytes([data[-9] ^ 1]) + data[-8:], "is damaged"),
        (data[: start + 4] + hashlib.sha256(other).digest() + other, "is damaged"),
        (data[:start] + b"\2" + data[start + 1 :], "has format version 2; .* reads up to 1"),
    ]:
        (tmp_path / "model.cuda").write_bytes(content)
        with pytest.raises(Error, match=rf"model\.cuda' {message}"):
            launcher.load(tmp_path / "model.cuda")


@cache
def arithmetic():
    """Each binary operation of the host on i8, compiled for the CPU."""
    names = sorted(integers.OPERATIONS - {"select", "trunci", "extui"})
    lines = [
        f"%{x}_ = arith.cmpi {x}, %a, %b : i8 %{x} = arith.extsi %{x}_ : i1 to i8"
        if len(x) <= 3 and x != "ori"
        else f"%{x} = arith.{x} %a, %{'shift' if x.startswith('sh') else 'b'} : i8"
        for x in names
    ]
    results = ", ".join(["i8"] * len(names))
    body = f"{' '.join(lines)} return {', '.join(f'%{x}' for x in names)} : {results}"
    source = f"func.func @main(%a: i8, %b: i8, %shift: i8) -> ({results}) {{ {body} }}"
    return names, enzyme_mlir.compile(source)["main"]


@settings(deadline=None, derandomize=True)
@given(st.integers(-127, 127), st.integers(-128, 127).filter(bool), st.integers(0, 7))
def test_the_hosts_integers_are_those_of_arith(a, b, shift):
    names, function = arithmetic()
    found = [integers.compute(x, 8, [a, shift if x.startswith("sh") else b]) for x in names]
    assert dict(zip(names, found, strict=True)) == dict(
        zip(names, function(a, b, shift), strict=True)
    )


def test_the_command_emits_without_a_gpu_and_runs_with_one(mock, tmp_path, capsys):
    (tmp_path / "in.mlir").write_text(SOURCE)
    command = [str(tmp_path / "in.mlir"), "--target", "cuda"]
    for form in ("ptx", "program"):
        assert run_command.main([*command, "--emit", form, "-o", str(tmp_path / form)]) == 0
    assert not mock.calls
    assert launcher.load(tmp_path / "program").text() == (tmp_path / "ptx").read_text()
    assert run_command.main([*command, "[1, 2]", "[0, 0]", "3"]) == 0
    assert capsys.readouterr().out == "[1., 2.]\n2\narg1 = [4., 7.]\n"
    assert run_command.main([*command, "[1]", "[0, 0]", "3"]) == 1
    assert re.search(r"in\.mlir:\d+:\d+: error: .* out of bounds", capsys.readouterr().err)
    assert run_command.main([command[0], "--emit", "ptx"]) == 1
    assert "go with --target cuda" in capsys.readouterr().err


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    compiled(SOURCE)
    folder = tmp_path_factory.mktemp("gpu-check")
    prepare.prepare(folder)
    return folder


def run_alone(folder, *arguments):
    """Run a prepared folder in a process that cannot import MLIR."""
    script = "import runpy, sys; sys.modules['mlir'] = None\n"
    script += "runpy.run_path(sys.argv.pop(1), run_name='__main__')"
    command = [sys.executable, "-c", script, str(folder), *arguments]
    return subprocess.run(command, capture_output=True, text=True, cwd=folder)


def test_the_hardware_check_passes_on_the_mock(mock, prepared, capsys, monkeypatch):
    assert sum(x.stat().st_size for x in prepared.rglob("*") if x.is_file()) < 4 << 20
    for path in prepare.SOURCES.values():
        lowered, plan = plan_of(path)
        assemble(plan.ptx, "sm_80")
        mock.devices[plan.ptx] = Emulator(lowered)
    monkeypatch.setattr(run, "_REPEATS", 1)
    monkeypatch.setitem(sys.modules, "rivals", None)
    monkeypatch.setattr(driver, "_BLOCKS_PER_MULTIPROCESSOR", 2)
    assert run.main(prepared, ["--elements", "150"]) == 0
    assert capsys.readouterr().out.count(" right") == len(prepare.cases())


def test_the_rivals_compute_the_same(prepared):
    jax = pytest.importorskip("jax")
    from benchmarks.gpu.rivals import RIVALS

    counts = {x["name"]: x["arguments"] for x in json.loads((prepared / "cases.json").read_text())}
    for name, rival in RIVALS.items():
        with np.load(prepared / f"{name}.npz") as stored, jax.enable_x64(True):
            arrays = [x if x.ndim else x.item() for x in stored.values()]
            found = rival(*arrays[: counts[name]])
        assert run.agree([np.asarray(x) for x in found], arrays[counts[name] :])


def test_on_a_real_gpu_without_mlir(prepared):
    outcome = run_alone(prepared, "--elements", "100000")
    if lack := re.match(
        r"gpu-check: error: there is no (NVIDIA driver|CUDA device)", outcome.stderr
    ):
        assert outcome.returncode == 1
        pytest.skip(f"needs a GPU, and there is no {lack[1]}")
    assert outcome.returncode == 0, outcome.stdout + outcome.stderr
