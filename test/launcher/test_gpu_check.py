"""`tools/gpu-check`, on the mock driver and on a GPU if there is one."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest
from cuda_support import assemble, plan_of
from emulator import Emulator
from llvm_effort import unoptimised

import enzyme_mlir
from benchmarks.gpu import prepare, run
from enzyme_mlir import launcher
from enzyme_mlir.launcher import driver


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    def compile(source, target="cpu", usual=enzyme_mlir.compile):
        return launcher.Program(plan_of(source)[1]) if target == "cuda" else usual(source)

    folder = tmp_path_factory.mktemp("gpu-check")
    with pytest.MonkeyPatch.context() as patch, unoptimised():
        patch.setattr(enzyme_mlir, "compile", compile)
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
