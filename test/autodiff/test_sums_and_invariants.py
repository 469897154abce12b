"""Work that leaves its place in a nest of loops must still give the values that it gave there."""

import numpy as np
import pytest
from asking import ask, program
from numpy.testing import assert_allclose

import enzyme_mlir

FUNCTIONS = program("""
// The sum of the rows' products, times the last of them.
func.func @last(%x: !grid) -> f64 {
  %n = memref.dim %x, %c0 : !grid
  %d = memref.dim %x, %c1 : !grid
  %r:2 = scf.for %i = %c0 to %n step %c1 iter_args(%sum = %f0, %old = %f0) -> (f64, f64) {
    %product = scf.for %j = %c0 to %d step %c1 iter_args(%p = %f1) -> f64 {
      %v = memref.load %x[%i, %j] : !grid
      %q = arith.mulf %p, %v : f64
      scf.yield %q : f64
    }
    %next = arith.addf %sum, %product : f64
    scf.yield %next, %product : f64, f64
  }
  %y = arith.mulf %r#0, %r#1 : f64
  return %y : f64
}

// The sum of a * t[k] * (i % d) over i < n and j < d.
func.func @idle(%a: f64, %t: tensor<?xf64>, %k: index, %n: index, %d: index) -> f64 {
  %y = scf.for %i = %c0 to %n step %c1 iter_args(%before = %f0) -> f64 {
    %after = scf.for %j = %c0 to %d step %c1 iter_args(%sum = %before) -> f64 {
      %element = tensor.extract %t[%k] : tensor<?xf64>
      %rest = arith.remui %i, %d : index
      %word = arith.index_cast %rest : index to i64
      %number = arith.sitofp %word : i64 to f64
      %factor = arith.mulf %element, %number : f64
      %term = arith.mulf %a, %factor : f64
      %next = arith.addf %sum, %term fastmath<reassoc> : f64
      scf.yield %next : f64
    }
    scf.yield %after : f64
  }
  return %y : f64
}

// Counts the leaves of a tree with d branches at a node, and adds depth % d for each branch.
func.func @tree(%depth: index, %d: index) -> index {
  %is_leaf = arith.cmpi eq, %depth, %c0 : index
  %y = scf.if %is_leaf -> index {
    scf.yield %c1 : index
  } else {
    %total = scf.for %j = %c0 to %d step %c1 iter_args(%sum = %c0) -> index {
      %lower = arith.subi %depth, %c1 : index
      %below = func.call @tree(%lower, %d) : (index, index) -> index
      %rest = arith.remui %depth, %d : index
      %term = arith.addi %below, %rest : index
      %next = arith.addi %sum, %term : index
      scf.yield %next : index
    }
    scf.yield %total : index
  }
  return %y : index
}""").replace("!grid", "memref<?x?xf64>")


@pytest.fixture(scope="module")
def compiled():
    source = ask(FUNCTIONS, "autodiff", "dup", "activenoneed", callee="last", name="dlast")
    activity = "active const const const const"
    source = ask(source, "autodiff", activity, "activenoneed", callee="idle", name="didle")
    return enzyme_mlir.compile(source)


def test_a_result_that_no_iteration_reads_gets_its_seed_beside_a_sum(compiled):
    x, dx = np.random.default_rng(0).uniform(1, 2, (40, 3)), np.zeros((40, 3))
    compiled["dlast"](x, dx, 1.0)
    products = x.prod(axis=1)
    seeds = products[-1] + products.sum() * (np.arange(40) == 39)
    assert_allclose(dx, (seeds * products)[:, None] / x)


@pytest.mark.parametrize(("k", "d"), [(1, 3), (1 << 40, 0)])
def test_a_loop_without_iterations_neither_divides_nor_reads(compiled, k, d):
    t, slope = np.array([5.0, 7.0]), sum(7 * (i % d) for i in range(100) for _ in range(d))
    assert compiled["idle"](2.0, t, k, 100, d) == 2 * slope
    assert compiled["didle"](2.0, t, k, 100, d, 1.0) == slope


def test_nor_does_one_in_a_recursion(compiled):
    assert [compiled["tree"](2, d) for d in (0, 3)] == [0, 3 * (3 * (1 + 1) + 2)]
