"""Ctrl-C, in a call and in a compilation."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import enzyme_mlir
from enzyme_mlir.ir import walk

SQUARE = "func.func @f(%x: f64) -> f64 { %y = arith.mulf %x, %x : f64  return %y : f64 }"


def test_a_call_is_interrupted():
    command = [sys.executable, Path(__file__).with_name("interrupted_calls.py")]
    environment = os.environ | {"ENZYME_MLIR_NUM_THREADS": "3"}
    run = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert run.returncode == 0, run.stdout + run.stderr


@pytest.fixture
def ctrl_c_in_a_callback(monkeypatch):
    """The signal comes in the next walk, where MLIR would turn an exception into another."""

    def where(op, *rest, usual=walk.where):
        monkeypatch.undo()
        op.walk(lambda _: signal.raise_signal(signal.SIGINT) or walk._ADVANCE)
        return usual(op, *rest)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: monkeypatch.setattr(walk, "where", where)
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


def test_a_compilation_is_interrupted_and_can_be_repeated(ctrl_c_in_a_callback):
    f = enzyme_mlir.compile(SQUARE)["f"]
    for compile_and_call, wanted in [
        (lambda: enzyme_mlir.compile(SQUARE)["f"](3.0), 9),
        (lambda: enzyme_mlir.gradient(f)(3.0), 6),
    ]:
        ctrl_c_in_a_callback()
        with pytest.raises(KeyboardInterrupt):
            compile_and_call()
        assert compile_and_call() == wanted
