"""Memory stays flat over many calls and compilations, on one thread or several.

Each measurement has a process of its own, in which no other test has left freed memory to reuse.
"""

import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import enzyme_mlir
from enzyme_mlir.runtime.engines import trim_heap

COMPILATIONS = int(os.environ.get("ENZYME_TEST_COMPILATIONS", "10"))
SOURCE = """
!t = tensor<?xf64>
func.func private @sines(%x: !t, %n: index) -> !t {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %y = scf.for %i = %c0 to %n step %c1 iter_args(%a = %x) -> !t {
    %b = math.sin %a : !t
    scf.yield %b : !t
  }
  return %y : !t
}
func.func @slopes(%x: !t, %seed: !t, %n: index) -> !t {
  %dx = enzyme.autodiff @sines(%x, %n, %seed) {
    activity = [#enzyme<activity enzyme_active>, #enzyme<activity enzyme_const>],
    ret_activity = [#enzyme<activity enzyme_activenoneed>]
  } : (!t, index, !t) -> !t
  return %dx : !t
}"""
SMALL = "func.func @f(%x: f64) -> f64 { %y = math.exp %x : f64 return %y : f64 }"


def resident_kib():
    gc.collect()
    trim_heap()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") >> 10


def growth(step, count):
    for _ in range(count // 10):
        step()
    before = resident_kib()
    for _ in range(count):
        step()
    return resident_kib() - before


def measure():
    slopes = enzyme_mlir.compile(SOURCE)["slopes"]
    short, long = np.ones(3), np.ones(10_000)

    def fail():
        try:
            slopes(short, long, 2)
        except enzyme_mlir.Error:
            return
        raise AssertionError("a seed of the wrong shape must fail once the tape is full")

    print(
        growth(lambda: slopes(short, short, 2), 40_000),
        growth(fail, 40_000),
        growth(lambda: slopes(long, long, 1), 300),
        growth(lambda: enzyme_mlir.compile(SMALL)["f"](1.0), COMPILATIONS),
    )


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_is_flat():
    run = subprocess.run([sys.executable, __file__], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    *calls, compilations = map(int, run.stdout.split())
    assert max(calls) < 400  # The smallest block that could leak would make 625 KiB.
    assert compilations < 6000  # Each program that stayed would add over 2,000.


def test_a_tape_that_cannot_be_allocated():
    source = SOURCE.replace("tensor<?xf64>", "f64")
    function = enzyme_mlir.compile(source, memory_budget="inf")["slopes"]
    with pytest.raises(enzyme_mlir.Error, match=r"<string>:\d+:\d+: error: cannot allocate"):
        function(1.0, 1.0, 2**50)
    assert function(1.0, 1.0, 1) == np.cos(1)


def test_threads_differentiate_call_and_fail_at_once():
    def work(size):
        slopes = enzyme_mlir.compile(SOURCE)["slopes"]
        x = np.linspace(0, 1, size)
        for _ in range(20):
            np.testing.assert_allclose(slopes(x, x, 2), x * np.cos(np.sin(x)) * np.cos(x))
            with pytest.raises(enzyme_mlir.Error, match="shape"):
                slopes(x, x[1:], 2)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        with ThreadPoolExecutor(3) as threads:
            list(threads.map(work, [3, 700, 20_000]))
    finally:
        sys.setswitchinterval(interval)


if __name__ == "__main__":
    measure()
