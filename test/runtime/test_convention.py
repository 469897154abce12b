"""The calling convention, as a native caller uses it: on threads that Python does not know."""

import ctypes
import shutil
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest
from mlir import ir

import enzyme_mlir
from enzyme_mlir.runtime import native
from enzyme_mlir.runtime.engines import native_source

INPUTS = Path(__file__).with_name("Inputs")
LIBC = ctypes.CDLL(None)
LARGE = 300_000


@pytest.fixture(scope="module")
def program():
    return enzyme_mlir.compile(INPUTS / "entries.mlir")


def call(function, members, *values):
    """Start a thread at an entry, with a struct of `members`. Return its status and the struct."""
    frame = ctypes.create_string_buffer(struct.pack(members, *values), 256)
    thread, status = ctypes.c_void_p(), ctypes.c_int64()
    entry = ctypes.c_void_p(function._code.address)
    assert LIBC.pthread_create(ctypes.byref(thread), None, entry, frame) == 0
    assert LIBC.pthread_join(thread, ctypes.byref(status)) == 0
    return ctypes.c_int32(status.value).value, frame


def doubles(address, count):
    return (ctypes.c_double * count).from_address(address)[:]


def test_scalars_lie_as_in_a_c_struct(program):
    status, frame = call(program["mix"], "bf?ddh", -3, 1.5, True, 2, 7, 10)
    assert (status, struct.unpack_from("bf?ddh hd?f", frame)[6:]) == (0, (7, 7, True, 2.25))
    assert program["mix"](-3, 1.5, False, 2 + 7j, 10) == (7, 7, False, 2.25)


def test_a_strided_memref_and_a_view_of_it(program):
    m = np.arange(6.0).reshape(2, 3)
    status, frame = call(program["negate_row"], "P2q2q q", m.ctypes.data, 3, 2, 8, 24, 1)
    assert (status, m.tolist()) == (0, [[0, -1, 2], [3, -4, 5]])
    assert struct.unpack_from("PPqq", frame, 48) == (0, m.ctypes.data + 8, 2, 24)


def test_a_dynamic_result_lasts_until_it_is_released(program):
    small, out, kept = np.arange(3.0), np.zeros(3), []
    for x in np.arange(8.0).reshape(2, 4):
        given = small.ctypes.data, x.ctypes.data, 4, out.ctypes.data
        status, frame = call(program["squares"], "P Pq P", *given)
        assert (status, out.tolist()) == (0, [0, 1, 4])
        kept.append(struct.unpack_from("PPq", frame, 32))
    assert [doubles(data, size) for _, data, size in kept] == [[0, 1, 4, 9], [16, 25, 36, 49]]
    for owner, _, _ in kept:
        native.core().release(owner)


@pytest.mark.parametrize("size", [0, 5, 10_000])
def test_each_tensor_has_memory_of_its_own(program, size):
    x = np.arange(float(size))
    status, frame = call(program["repeat"], "Pq", x.ctypes.data, size)
    found = [struct.unpack_from("PPq", frame, offset) for offset in (16, 40, 64)]
    assert status == 0 and len({owner for owner, _, _ in found} - {0}) == 3
    assert [doubles(data, count) for _, data, count in found] == [[*x], [*-x], [*-x]]
    for owner, _, _ in found:
        native.core().release(owner)


def test_a_large_result_is_computed_in_an_aligned_buffer(program):
    x, raw = np.arange(float(LARGE)), np.zeros(LARGE + 9)
    out = raw[-raw.ctypes.data % 64 // 8 :][:LARGE]
    assert call(program["large"], "PP", x.ctypes.data, out.ctypes.data)[0] == 0
    np.testing.assert_array_equal(out, x * x)
    status, _ = call(program["large"], "PP", x.ctypes.data, out.ctypes.data + 8)
    assert b"is not aligned" in program["large"]._code.messages()[status]


@pytest.mark.parametrize("sign", [1, -1])
def test_large_results_come_from_anywhere(program, sign):
    x = np.arange(float(LARGE))
    y = x * x
    found = program["larger"](x, np.zeros(()), sign < 0)
    program["larger"](x + 1, np.zeros(()), sign < 0)
    for array, wanted in zip(found, [(y * y).reshape(3, -1), sign * y, x, y * y], strict=True):
        np.testing.assert_array_equal(array, wanted, strict=True)
        assert array.flags.writeable
        assert sum(np.shares_memory(array, other) for other in (x, *found)) == 1


def test_a_failed_check_is_a_status(program):
    status, _ = call(program["divide"], "qq", 7, 0)
    assert b"entries.mlir:29:8: error:" in program["divide"]._code.messages()[status]
    status, frame = call(program["divide"], "qq", 7, 2)
    assert (status, struct.unpack_from("qqq", frame)) == (0, (7, 2, 3))


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_c_program_calls_from_several_threads(program, tmp_path):
    command = ["cc", "-shared", "-fPIC", "-pthread", INPUTS / "caller.c", "-o", tmp_path / "a.so"]
    subprocess.run(command, check=True)
    entries = [program[name]._code.address for name in ("mix", "negate_row", "squares", "divide")]
    messages = program["divide"]._code.messages()
    release = ctypes.cast(native.core().release, ctypes.c_void_p).value
    table = (ctypes.c_void_p * 6)(*entries, ctypes.addressof(messages), release)
    assert ctypes.CDLL(tmp_path / "a.so").run(table) == 0


def test_the_native_sources_are_stock_mlir():
    parts = ["memory calls interrupts", "pool", "stack stack_linux", "stack stack_darwin"]
    files = {x.stem for x in Path(native.__file__).parent.glob("*.mlir")}
    assert files == {"common", *" ".join(parts).split()}
    constants = dict.fromkeys(["KEY", "PAGE_MASK", "THREADS"], "1 : i64")
    constants |= dict.fromkeys(["MADV_HUGEPAGE", "SIGNAL"], "1 : i32")
    with ir.Context():
        for part in parts:
            assert ir.Module.parse(native_source(part.split(), constants)).operation.verify()
