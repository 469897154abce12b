"""Programs, functions, operators and errors go to other processes."""

import os
import pickle
import signal
import subprocess
import sys
import threading
from pathlib import Path
from weakref import WeakValueDictionary

import numpy as np
import pytest
from llvm_effort import unoptimised

import enzyme_mlir
from enzyme_mlir import pickling

SOURCE = """
func.func @f(%x: tensor<2xf64>, %k: f64) -> tensor<2xf64> {
  %all = tensor.splat %k : tensor<2xf64>
  %kx = arith.mulf %all, %x : tensor<2xf64>
  %y = arith.mulf %kx, %x : tensor<2xf64>
  return %y : tensor<2xf64>
}
func.func @pick(%x: tensor<?xf64>, %i: index) -> f64 {
  %y = tensor.extract %x[%i] : tensor<?xf64>
  return %y : f64
}"""
X = np.array([1.0, 2.0])


@pytest.fixture
def sent(monkeypatch):
    """Return what restores an object as a process that has never seen it would."""

    def send(value):
        data = pickle.dumps(value)
        monkeypatch.setattr(pickling, "_alive", WeakValueDictionary())
        restored = pickle.loads(data)
        assert restored is not value
        return restored

    with unoptimised():
        yield send


def test_a_program_keeps_its_checks_and_positions(sent):
    program = sent(enzyme_mlir.compile(SOURCE, check_bounds=True))
    assert list(program) == ["f", "pick"] and program["pick"](X, 1) == 2
    with pytest.raises(enzyme_mlir.Error) as caught:
        program["pick"](X, 2)
    error = sent(caught.value)
    assert (error.message, error.position) == (caught.value.message, ("<string>", 9, 8))


def test_operators_keep_their_options(sent):
    f, pattern = enzyme_mlir.compile(SOURCE)["f"], np.eye(2)
    jacobian = enzyme_mlir.jacobian(f, sparsity=pattern, value=True)
    pattern[:] = 1
    value, matrix = sent(jacobian)(X, 3.0)
    assert value.tolist() == [3, 12] and matrix.data.tolist() == [6, 12]
    kept = sent(enzyme_mlir.pullback(f, wrt=1).at(X, 3.0))
    assert kept.value.tolist() == [3, 12] and kept(np.ones(2)) == 5


def test_other_targets(sent):
    source = SOURCE[: SOURCE.index("func.func @pick")]
    pytest.importorskip("jax")
    assert sent(enzyme_mlir.compile(source, target="xla")["f"])(X, 3.0).tolist() == [3, 12]
    pytest.importorskip("cuda")
    program = enzyme_mlir.compile(source, target="cuda")
    assert sent(program["f"])._program.text() == program.text()


def test_pools_compile_once_and_have_the_custom_rules(tmp_path):
    command = [sys.executable, Path(__file__).with_name("pooled.py"), tmp_path]
    run = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert run.returncode == 0, run.stderr


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_that_is_forked_while_another_thread_compiles_can_compile():
    program, started = enzyme_mlir.compile(SOURCE), threading.Event()

    def call():
        started.set()
        return program["f"](X, 3.0).tolist()

    thread = threading.Thread(target=call)
    thread.start()
    started.wait()
    if not (child := os.fork()):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(60)
        try:
            os._exit(call() != [3, 12] or program["pick"](X, 0) != 1)
        finally:
            os._exit(1)
    thread.join()
    assert os.waitpid(child, 0)[1] == 0
