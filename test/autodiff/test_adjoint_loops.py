"""The rewrites that speed up a reverse sweep must not change its values."""

import numpy as np
import pytest
from asking import ask, expanded, program, reverse, run
from numpy.testing import assert_allclose

import enzyme_mlir
from enzyme_mlir.ir import remarks

STENCIL = program("""
func.func @f(%a: !grid, %b: !grid, %swap: i1) {
  %rows = memref.dim %a, %c0 : !grid
  %columns = memref.dim %a, %c1 : !grid
  %m = arith.subi %rows, %c1 : index
  %n = arith.subi %columns, %c3 : index
  %target = arith.select %swap, %a, %b : !grid
  scf.for %i = %c0 to %m step %c1 {
    %below = arith.addi %i, %c1 : index
    scf.for %j = %c1 to %n step %c1 {
      %left = arith.subi %j, %c1 : index
      %far = arith.addi %j, %c3 : index
      %u = memref.load %a[%i, %left] : !grid
      %v = memref.load %a[%below, %j] : !grid
      %w = memref.load %a[%i, %far] : !grid
      %r = math.fma %u, %v, %w : f64
      memref.store %r, %target[%i, %j] : !grid
    }
  }
  return
}""").replace("!grid", "memref<?x?xf64>")


def stencil_adjoint(a, da, b, db, in_place):
    """The same loops, and their adjoint, in Python."""
    target, dtarget = (a, da) if in_place else (b, db)
    tape = []
    for i, j in np.ndindex(max(len(a) - 1, 0), max(a.shape[1] - 4, 0)):
        tape.append((i, j + 1, a[i, j], a[i + 1, j + 1]))
        target[i, j + 1] = a[i, j] * a[i + 1, j + 1] + a[i, j + 4]
    for i, j, u, v in reversed(tape):
        seed = dtarget[..., i, j].copy()
        dtarget[..., i, j] = 0
        da[..., i, j - 1] += seed * v
        da[..., i + 1, j] += seed * u
        da[..., i, j + 3] += seed


@pytest.mark.parametrize("lanes", [(), (3,)])
def test_a_gathered_stencil_at_every_small_size_and_in_place(lanes):
    source = ask(STENCIL, "autodiff", "dup dup const", width=lanes[0] if lanes else 1)
    main, rng = run(source), np.random.default_rng(0)
    for shape in [(0, 6), (1, 9), (2, 4), (2, 5), (3, 7), (4, 8), (5, 9), (3, 31)]:
        for in_place in (False, True):
            arrays = [rng.normal(size=x) for x in (shape, lanes + shape) * 2]
            expected = [array.copy() for array in arrays]
            stencil_adjoint(*expected, in_place)
            main(*arrays, in_place)
            for found, wanted in zip(arrays, expected, strict=True):
                assert_allclose(found, wanted, atol=1e-13)


def test_the_adjoint_of_a_stencil_stores_each_element_once():
    source = program("""
    func.func @f(%a: memref<9xf64>, %b: memref<9xf64>) {
      scf.for %i = %c0 to %c7 step %c1 {
        %j = arith.addi %i, %c2 : index
        %u = memref.load %a[%i] : memref<9xf64>
        %v = memref.load %a[%j] : memref<9xf64>
        %r = arith.mulf %u, %v : f64
        memref.store %r, %b[%i] : memref<9xf64>
      }
      return
    }""")
    enzyme_mlir.check_derivatives(source, "f", np.arange(1.0, 10), np.zeros(9))
    request = ask(source, "autodiff", "dup dup")[len(source) :]
    distinct = request.replace("xf64>, %", "xf64> {llvm.noalias}, %", 3)
    distinct = distinct.replace("xf64>) -> () {", "xf64> {llvm.noalias}) -> () {", 1)
    adjoint = expanded(source + distinct).split("scf.for")[2].split("scf.yield")[0]
    assert adjoint.count("memref.store") == 2  # One clears the seed.


NEAREST = program("""
func.func @f(%points: memref<4x3xf64>) -> f64 {
  %y = scf.for %i = %c0 to %c4 step %c1 iter_args(%least = %f5) -> f64 {
    %norm = scf.for %j = %c0 to %c3 step %c1 iter_args(%s = %f0) -> f64 {
      %v = memref.load %points[%i, %j] : memref<4x3xf64>
      %t = math.fma %v, %v, %s : f64
      scf.yield %t : f64
    }
    %less = arith.minimumf %least, %norm : f64
    scf.yield %less : f64
  }
  return %y : f64
}""")


@pytest.mark.parametrize("width", [1, 2])
def test_the_adjoint_of_a_loop_that_lost_a_minimum_is_skipped(width):
    points = np.array([[1, 1, 1], [2, 0, 0], [0.5, -1, 0], [1, 0, 1.0]])
    seeds = np.array([1.0, 3.0]) if width > 1 else 1.0
    gradient = np.ones((*np.shape(seeds), 4, 3))
    reverse(NEAREST, "dup", "activenoneed", width)(points, gradient, seeds)
    assert_allclose(gradient, 1 + np.multiply.outer(seeds, 2 * points * [[0], [0], [1], [0]]))
    assert "scf.if" in expanded(ask(NEAREST, "autodiff", "dup", "activenoneed", width))


@pytest.mark.parametrize(("kind", "dtype"), [("f64", np.float64), ("f32", np.float32)])
def test_a_shared_reciprocal_holds_over_the_whole_range(kind, dtype):
    source = program("""
    func.func @f(%x: !v, %y: !v, %r: !v) {
      %n = memref.dim %r, %c0 : !v
      scf.for %i = %c0 to %n step %c1 {
        %a = memref.load %x[%i] : !v
        %b = memref.load %y[%i] : !v
        %q = arith.divf %a, %b : !f
        memref.store %q, %r[%i] : !v
      }
      return
    }""").replace("!v", "memref<?x!f>")
    limits = np.finfo(dtype)
    exponents = np.linspace(limits.minexp - limits.nmant + 2, limits.maxexp - 1, 90).astype(int)
    numbers = np.r_[0, np.inf, np.ldexp(-1.25, exponents)].astype(dtype)
    x, y = (grid.ravel() for grid in np.meshgrid(numbers, numbers))
    with remarks.collecting() as made:
        gradient = reverse(source.replace("!f", kind), "dup dup dup")
        dx, dy, scaled, r, unused = np.zeros((5, *x.shape), dtype)
        gradient(x, dx, y, dy, r, np.ones_like(x))
        gradient(x, scaled, y, unused, r, x.copy())
    assert any("reciprocal" in remark.message for remark in made)
    with np.errstate(all="ignore"):
        (a, j), (b, k) = np.frexp(x.astype(float)), np.frexp(y.astype(float))
        wanted = np.array([1 / y, np.ldexp(-a / b / b, j - 2 * k), x / y], dtype)
    assert_allclose([dx, dy, scaled], wanted, rtol=4 * limits.eps, atol=limits.smallest_subnormal)
