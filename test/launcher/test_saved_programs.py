"""Saving and loading programs, from Python and by the command."""

import ctypes
import hashlib
import json
import os
import re
import zlib
from types import SimpleNamespace

import numpy as np
import pytest
from cuda_support import assemble, random
from sample_program import SAMPLE, SOURCE

from enzyme_mlir import Error, launcher
from enzyme_mlir.cli import run as run_command
from enzyme_mlir.launcher import archive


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


def test_a_plan_is_stored_under_the_keys_of_version_1():
    def stored(data):
        return json.loads(zlib.decompress(data[len(archive.MAGIC) + 4 + 32 :]))

    data = SAMPLE.read_bytes()
    again = archive.to_bytes(archive.from_bytes(data, "sample"))
    assert json.dumps(stored(again)) == json.dumps(stored(data))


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
