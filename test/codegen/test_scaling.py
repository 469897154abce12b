"""Wide lanes, long functions, runs of elementwise ops and long chains of calls."""

from pathlib import Path

import numpy as np
import pytest
from asking import ask, program
from llvm_effort import unoptimised

import enzyme_mlir
from enzyme_mlir.backends.cpu import long_functions

LORENZ = (Path(__file__).parents[2] / "examples" / "lorenz96.mlir").read_text()
RNG = np.random.default_rng(0)


@pytest.mark.parametrize("width", [28])
def test_wide_lanes_agree_with_single_runs(width):
    source = LORENZ.replace("memref<8x8x", f"memref<{width}x8x")
    program = enzyme_mlir.compile(source.replace("width = 8", f"width = {width}"))
    x0, seeds = RNG.random(8), RNG.random((width, 8))
    tangents, gradients = np.zeros((2, width, 8))
    program["forward8"](x0, seeds, np.empty(8), tangents, 50)
    program["reverse8"](x0, gradients, np.empty(8), seeds.copy(), 50)
    for seed, tangent, gradient in zip(seeds, tangents, gradients, strict=True):
        expected = np.zeros((2, 8))
        program["forward1"](x0, seed, np.empty(8), expected[0], 50)
        program["reverse1"](x0, expected[1], np.empty(8), seed.copy(), 50)
        np.testing.assert_allclose([tangent, gradient], expected, rtol=1e-12)


SQUARES = program("""
func.func private @f(%x: memref<3xf64>, %y: memref<3xf64>, %s: f64) -> f64 {
  %t = memref.alloc(%c3) : memref<?xf64>
  %v = memref.cast %t : memref<?xf64> to memref<3xf64>
  %p = arith.mulf %s, %s : f64
  %is_small = arith.cmpf olt, %s, %f5 : f64
  scf.for %i = %c0 to %c3 step %c1 {
    %a = memref.load %x[%i] : memref<3xf64>
    %b = arith.mulf %a, %a : f64
    memref.store %b, %t[%i] : memref<?xf64>
  }
  scf.for %i = %c0 to %c3 step %c1 {
    scf.if %is_small {
      %a = memref.load %v[%i] : memref<3xf64>
      %b = arith.mulf %a, %p : f64
      memref.store %b, %x[%i] : memref<3xf64>
      memref.store %a, %y[%i] : memref<3xf64>
    }
  }
  memref.dealloc %t : memref<?xf64>
  return %p : f64
}""")


@unoptimised()
def check_squares(width):
    """x, y = x² s², x², and s² is returned."""
    source = ask(SQUARES, "fwddiff", "dup dup dup", "dup", width, name="forward")
    source = ask(source, "autodiff", "dup dup active", "active", width, name="reverse")
    compiled = enzyme_mlir.compile(source.replace("xf64>, %a", "xf64> {llvm.noalias}, %a"))
    x, s, (dx, dy), ds = RNG.random(3), 1.5, RNG.random((2, width, 3)), RNG.random(width)
    expected = {
        "forward": (2 * x * s * (s * dx + x * ds[:, None]), 2 * x * dx, 2 * s * ds),
        "reverse": (2 * x * (s * s * dx + dy), 0 * dy, 2 * s * (ds + dx @ x**2)),
    }
    for name, derivatives in expected.items():
        buffers = x.copy(), dx.copy(), np.empty(3), dy.copy()
        value, derivative = compiled[name](*buffers, s, ds)
        assert value == s * s
        np.testing.assert_allclose(buffers[::2], [x * x * s * s, x * x])
        np.testing.assert_allclose(buffers[1::2], derivatives[:2])
        np.testing.assert_allclose(derivative, derivatives[2])
    return compiled


def test_strips_of_lanes_update_the_primal_once():
    assert "tensor<64xf64>" in check_squares(130).text()


def test_the_parts_of_a_function_share_its_values_and_buffers(monkeypatch):
    monkeypatch.setattr(long_functions, "MAX_SIZE", 8)
    monkeypatch.setattr(long_functions, "PART_SIZE", 8)
    assert "load volatile <2 x double>" in check_squares(2).text("llvm")


def test_a_run_of_elementwise_ops_needs_only_its_results():
    program = enzyme_mlir.compile("""!t = tensor<?xf64>
    func.func @f(%x: !t, %y: !t, %i: index) -> (!t, !t, f64) {
      %a = arith.addf %x, %y : !t
      %b = arith.mulf %a, %x : !t
      %c = arith.subf %b, %a : !t
      %d = arith.mulf %c, %b : !t
      %element = tensor.extract %d[%i] : !t
      %e = arith.divf %d, %c : !t
      %f = arith.addf %e, %d : !t
      %g = arith.mulf %f, %e : !t
      return %c, %g, %element : !t, !t, f64
    }""")
    x, y = RNG.random((2, 100_003)) + 2
    c, g, element = program["f"](x, y, 7)
    b = (x + y) * x
    d = c * b
    assert np.array_equal(c, b - (x + y))
    assert np.array_equal(g, (d / c + d) * (d / c))
    assert element == d[7]
    assert program.text("llvm").count("define internal") == 2


def test_a_chain_of_calls_on_dynamic_tensors():
    links = [
        f"""func.func {"private" * bool(k)} @f{k}(%x: !t) -> !t {{
          %y = arith.negf %x : !t
          %z = func.call @f{k + 1}(%y) : (!t) -> !t
          %w = arith.subf %x, %z : !t
          return %w : !t
        }}"""
        for k in range(50)
    ]
    last = "func.func @f50(%x: !t) -> !t { return %x : !t }"
    program = enzyme_mlir.compile("\n".join(["!t = tensor<?xf64>", *links, last]))
    x = np.arange(100_000.0)
    assert np.array_equal(program["f0"](x), 51 * x)
    assert np.array_equal(program["f50"](x), x)
