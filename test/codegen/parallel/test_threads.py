"""Parallel loops: their values, their failures, and the pool that runs them."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import enzyme_mlir

CONSTANTS = """
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c3 = arith.constant 3 : index
  %zero = arith.constant 0.0 : f64"""

SOURCE = f"""
// The sum and the maximum of every third element, from the second.
func.func @fold(%x: memref<?xf64>, %init: f64) -> (f64, f64) {{{CONSTANTS}
  %n = memref.dim %x, %c0 : memref<?xf64>
  %r:2 = scf.parallel (%i) = (%c1) to (%n) step (%c3) init (%init, %init) -> (f64, f64) {{
    %v = memref.load %x[%i] : memref<?xf64>
    scf.reduce(%v, %v : f64, f64) {{
    ^bb0(%a: f64, %b: f64):
      %s = arith.addf %a, %b : f64
      scf.reduce.return %s : f64
    }}, {{
    ^bb0(%a: f64, %b: f64):
      %s = arith.maximumf %a, %b : f64
      scf.reduce.return %s : f64
    }}
  }}
  return %r#0, %r#1 : f64, f64
}}

// Each iteration allocates, and calls a function that has a parallel loop of its own.
func.func @rows(%x: memref<?x?xf64>, %y: memref<?xf64>, %scratch: index) {{{CONSTANTS}
  %m = memref.dim %x, %c0 : memref<?x?xf64>
  %n = memref.dim %x, %c1 : memref<?x?xf64>
  scf.parallel (%i) = (%c0) to (%m) step (%c1) {{
    %copy = memref.alloc(%scratch) : memref<?xf64>
    scf.for %j = %c0 to %n step %c1 {{
      %v = memref.load %x[%i, %j] : memref<?x?xf64>
      %is_number = arith.cmpf ord, %v, %v : f64
      cf.assert %is_number, "not a number"
      %is_positive = arith.cmpf oge, %v, %zero : f64
      cf.assert %is_positive, "negative"
      memref.store %v, %copy[%j] : memref<?xf64>
    }}
    %r:2 = func.call @fold(%copy, %zero) : (memref<?xf64>, f64) -> (f64, f64)
    memref.store %r#0, %y[%i] : memref<?xf64>
    memref.dealloc %copy : memref<?xf64>
  }}
  return
}}

// A parallel loop in a sequential one keeps a copy for small sizes.
func.func @repeat(%x: memref<?x?xf64>) -> f64 {{{CONSTANTS}
  %m = memref.dim %x, %c0 : memref<?x?xf64>
  %n = memref.dim %x, %c1 : memref<?x?xf64>
  %total = scf.for %k = %c0 to %c3 step %c1 iter_args(%init = %zero) -> f64 {{
    %r = scf.parallel (%i, %j) = (%c0, %c0) to (%m, %n) step (%c1, %c1) init (%init) -> f64 {{
      %v = memref.load %x[%i, %j] : memref<?x?xf64>
      %w = arith.addf %v, %v : f64
      memref.store %w, %x[%i, %j] : memref<?x?xf64>
      scf.reduce(%v : f64) {{
      ^bb0(%a: f64, %b: f64):
        %s = arith.addf %a, %b : f64
        scf.reduce.return %s : f64
      }}
    }}
    scf.yield %r : f64
  }}
  return %total : f64
}}

// Adds the rows of %x to all but the first row of %t.
func.func @forall(%x: tensor<?x300xf64>, %t: tensor<?x300xf64>) -> tensor<?x300xf64> {{{CONSTANTS}
  %n = tensor.dim %x, %c0 : tensor<?x300xf64>
  %r = scf.forall (%i) = (1) to (%n) step (1) shared_outs(%o = %t) -> tensor<?x300xf64> {{
    %a = tensor.extract_slice %x[%i, 0] [1, 300] [1, 1] : tensor<?x300xf64> to tensor<300xf64>
    %b = tensor.extract_slice %o[%i, 0] [1, 300] [1, 1] : tensor<?x300xf64> to tensor<300xf64>
    %s = arith.addf %a, %b : tensor<300xf64>
    scf.forall.in_parallel {{
      tensor.parallel_insert_slice %s into %o[%i, 0] [1, 300] [1, 1]
          : tensor<300xf64> into tensor<?x300xf64>
    }}
  }}
  return %r : tensor<?x300xf64>
}}

// r[j, i] = x[i, j] + j
func.func @generic(%x: tensor<?x?xf64>, %t: tensor<?x?xf64>) -> tensor<?x?xf64> {{
  %r = linalg.generic {{
    indexing_maps = [affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (j, i)>],
    iterator_types = ["parallel", "parallel"]
  }} ins(%x : tensor<?x?xf64>) outs(%t : tensor<?x?xf64>) {{
  ^bb0(%v: f64, %old: f64):
    %j = linalg.index 1 : index
    %k = arith.index_cast %j : index to i64
    %f = arith.sitofp %k : i64 to f64
    %s = arith.addf %v, %f : f64
    linalg.yield %s : f64
  }} -> tensor<?x?xf64>
  return %r : tensor<?x?xf64>
}}"""

RNG = np.random.default_rng(0)
LONG = RNG.random(1_000_003)


@pytest.fixture(scope="module")
def program():
    return enzyme_mlir.compile(SOURCE)


@pytest.mark.parametrize("n", [0, 1, 2, 1000, len(LONG)])
def test_reductions(program, n):
    terms = LONG[1:n:3]
    total, largest = program["fold"](LONG[:n], 0.5)
    assert total == pytest.approx(0.5 + terms.sum(), rel=1e-13)
    assert largest == terms.max(initial=0.5)


def test_a_small_sum_keeps_its_order(program):
    assert program["fold"](LONG[:1000], 0.5)[0] == np.cumsum([0.5, *LONG[1:1000:3]])[-1]


@pytest.mark.parametrize("shape", [(0, 5), (3, 5), (701, 333)])
def test_loop_in_a_loop(program, shape):
    x = RNG.random(shape)
    doubled = x.copy()
    assert program["repeat"](doubled) == pytest.approx(7 * x.sum())
    assert np.array_equal(doubled, 8 * x)


@pytest.mark.parametrize("shape", [(300, 1000), (5, 400_000)])
def test_allocation_and_nesting(program, shape):
    x, y = RNG.random(shape), np.zeros(shape[0])
    program["rows"](x, y, shape[1])
    np.testing.assert_allclose(y, x[:, 1::3].sum(axis=1))


def test_the_first_failure_is_raised(program):
    x, y = RNG.random((300, 1000)), np.zeros(300)
    x[299, 0] = -1
    with pytest.raises(enzyme_mlir.Error, match="negative"):
        program["rows"](x, y, 1000)
    x[140, 0] = np.nan
    for _ in range(20):
        with pytest.raises(enzyme_mlir.Error, match="not a number"):
            program["rows"](x, y, 1000)
    with pytest.raises(enzyme_mlir.Error, match="cannot allocate"):
        program["rows"](x, y, 1 << 50)
    program["rows"](np.ones((300, 1000)), y, 1000)
    assert (y == 333).all()


@pytest.mark.parametrize("rows", [1, 4, 1001])
def test_forall(program, rows):
    x, t = RNG.random((2, rows, 300))
    assert np.array_equal(program["forall"](x, t), np.concatenate([t[:1], (x + t)[1:]]))


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (5, 7), (333, 701)])
def test_generic(program, shape):
    x = RNG.random(shape)
    assert np.array_equal(program["generic"](x, x.T), (x + np.arange(shape[1])).T)


def test_large_results_keep_their_memory(program):
    x = RNG.random((300, 300))
    corner = program["generic"](x, x)[:2, :2]
    others = [program["generic"](x + k, x) for k in range(1, 4)]
    others[0][:] = 0
    assert np.array_equal(corner, (x + np.arange(300)).T[:2, :2])
    assert np.array_equal(others[1], (x + 2 + np.arange(300)).T)


def test_large_static_results_are_arrays_of_their_own():
    f = enzyme_mlir.compile("""!t = tensor<100x100xf64>
    func.func @f(%x: !t) -> (!t, !t, !t, !t) {
      %ones = arith.constant dense<1.0> : !t
      %y = arith.negf %x : !t
      return %x, %y, %y, %ones : !t, !t, !t, !t
    }""")["f"]
    x = RNG.random((100, 100))
    for _ in range(2):
        results = f(x)
        for result, expected in zip(results, [x, -x, -x, np.ones_like(x)], strict=True):
            assert np.array_equal(result, expected)
            result[:] = 7
        assert (x < 1).all()


def test_concurrent_calls_agree(program):
    expected = program["fold"](LONG, 0.5)
    with ThreadPoolExecutor(4) as threads:
        assert set(threads.map(lambda _: program["fold"](LONG, 0.5), range(100))) == {expected}


def test_stand_alone_code_needs_no_runtime(program):
    text = program.text("llvm")
    assert "enzyme.task" in text
    assert "_mlir_enzyme" not in text
    assert "pthread" not in text


CHILD = """
import os, sys, numpy, enzyme_mlir
fold = enzyme_mlir.compile(sys.stdin.read())["fold"]
x = numpy.random.default_rng(0).random(1_000_003)
first = fold(x, 0.5)
if os.fork() == 0:
    os._exit(any(fold(x, 0.5) != first for _ in range(20)))
print(first, os.wait()[1])
"""


def in_a_process(threads):
    return subprocess.run(
        [sys.executable, "-W", "ignore", "-c", CHILD],
        input=SOURCE.partition("// Each iteration")[0],
        env={**os.environ, "ENZYME_MLIR_NUM_THREADS": threads},
        capture_output=True,
        text=True,
        timeout=120,
    )


@pytest.mark.parametrize("threads", ["1", "5"])
def test_any_thread_count_and_a_fork_give_the_same_sum(program, threads):
    assert in_a_process(threads).stdout == f"{program['fold'](LONG, 0.5)} 0\n"


def test_a_bad_thread_count_is_refused():
    assert "ENZYME_MLIR_NUM_THREADS is '0', and must be from 1" in in_a_process("0").stderr


def test_derivatives_of_a_large_parallel_loop():
    activity = "activity = [#enzyme<activity enzyme_dup>, #enzyme<activity enzyme_dup>]"
    buffers = "(%x: !x, %dx: !x, %y: !y, %dy: !y)"
    request = (
        f"@products(%x, %dx, %y, %dy) {{{activity}, ret_activity = []}} : (!x, !x, !y, !y) -> ()"
    )
    program = enzyme_mlir.compile(f"""!x = memref<?x?xf64> !y = memref<?xf64>
    func.func private @products(%x: !x, %y: !y) {{{CONSTANTS}
      %m = memref.dim %x, %c0 : !x
      %n = memref.dim %x, %c1 : !x
      %one = arith.constant 1.0 : f64
      scf.parallel (%i) = (%c0) to (%m) step (%c1) {{
        %product = memref.alloca() : memref<f64>
        %row = memref.alloc(%n) : !y
        memref.store %one, %product[] : memref<f64>
        scf.for %j = %c0 to %n step %c1 {{
          %v = memref.load %x[%i, %j] : !x
          memref.store %v, %row[%j] : !y
        }}
        scf.for %j = %c0 to %n step %c1 {{
          %v = memref.load %row[%j] : !y
          %p = memref.load %product[] : memref<f64>
          %q = arith.mulf %p, %v : f64
          memref.store %q, %product[] : memref<f64>
        }}
        %p = memref.load %product[] : memref<f64>
        memref.store %p, %y[%i] : !y
        memref.dealloc %row : !y
      }}
      return
    }}
    func.func @forward{buffers} {{ enzyme.fwddiff {request} return }}
    func.func @reverse{buffers} {{ enzyme.autodiff {request} return }}""")
    x = RNG.uniform(0.9, 1.1, (20_000, 50))
    expected, (y, dy) = x.prod(axis=1, keepdims=True) / x, np.zeros((2, len(x)))
    for _ in range(5):
        program["forward"](x, x * 0 + 1, y, dy)
        np.testing.assert_allclose(dy, expected.sum(axis=1))
        program["reverse"](x, dx := 0 * x, y, np.ones(len(x)))
        np.testing.assert_allclose(dx, expected)
