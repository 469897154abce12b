"""The instructions that float ops become, and the values of those that we lower ourselves."""

import re
from functools import cache

import numpy as np
import pytest
from cuda_support import Emulated

RELAXED = "fastmath<reassoc,nsz,contract>"
"""What the arithmetic of a derivative has."""
BODIES = {
    "root": "%r = math.sqrt %x {flags} : {t}",
    "reciprocal_root": "%r = math.rsqrt %x {flags} : {t}",
    "quotient": "%r = arith.divf %x, %y {flags} : {t}",
    "product": "%p = arith.mulf %x, %x {flags} : {t} %r = arith.addf %p, %y {flags} : {t}",
}
OTHERS = """
func.func @modulus(%z: complex<f32>) -> f32 {
  %r = complex.abs %z : complex<f32>
  return %r : f32
}
func.func @estimate(%x: f32) -> f32 {
  %r = math.rsqrt %x fastmath<afn> : f32
  return %r : f32
}
func.func @extrema(%x: f32, %y: f32, %u: f64, %v: f64, %a: tensor<2x2xf16>)
    -> (f32, f32, f64, f64, tensor<2x2xf16>) {
  %0 = arith.maximumf %x, %y : f32
  %1 = arith.minimumf %x, %y : f32
  %2 = arith.maximumf %u, %v : f64
  %3 = arith.minimumf %u, %v : f64
  %b = arith.negf %a : tensor<2x2xf16>
  %4 = arith.maximumf %a, %b : tensor<2x2xf16>
  return %0, %1, %2, %3, %4 : f32, f32, f64, f64, tensor<2x2xf16>
}
func.func @sums(%terms: memref<?xf32>, %sum: memref<f32>, %old: memref<?xf32>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %n = memref.dim %terms, %c0 : memref<?xf32>
  scf.parallel (%i) = (%c0) to (%n) step (%c1) {
    %term = memref.load %terms[%i] : memref<?xf32>
    %found = memref.atomic_rmw addf %term, %sum[] : (f32, memref<f32>) -> f32
    memref.store %found, %old[%i] : memref<?xf32>
  }
  return
}"""


@cache
def gpu():
    functions = [
        f"func.func @{name}_{t}_{kind}(%x: {t}, %y: {t}) -> {t} {{"
        f" {body.format(flags=flags, t=t)} return %r : {t} }}"
        for name, body in BODIES.items()
        for t in ("f16", "f32", "f64")
        for kind, flags in (("exact", ""), ("relaxed", RELAXED))
    ]
    return Emulated("\n".join([*functions, OTHERS]))


def instructions(name):
    found = re.findall(r"^\s+([a-z][\w.]+)", gpu().kernels_of(name), re.MULTILINE)
    return {x for x in found if re.search(r"\.(f\d\d|cas)", x) and not x.startswith("cvt")}


@pytest.mark.parametrize("kind", ["exact", "relaxed"])
@pytest.mark.parametrize("t", ["f16", "f32", "f64"])
def test_basic_operations_round_correctly(t, kind):
    wide = t.replace("16", "32")
    assert instructions(f"root_{t}_{kind}") == {f"sqrt.rn.{wide}"}
    assert instructions(f"reciprocal_root_{t}_{kind}") == {f"sqrt.rn.{wide}", f"rcp.rn.{wide}"}
    assert instructions(f"quotient_{t}_{kind}") == {f"div.rn.{wide}"}
    # Without `.rn`, ptxas would be free to fuse the two.
    fused = {f"fma.rn.{t}"} if kind == "relaxed" else {f"mul.rn.{t}", f"add.rn.{t}"}
    assert instructions(f"product_{t}_{kind}") == fused


def test_only_a_flag_allows_an_approximation():
    assert "sqrt.rn.f32" in instructions("modulus")
    assert instructions("estimate") == {"rsqrt.approx.f32"}
    assert re.findall(r"\w+\.(?:approx|full|ftz)\S*", gpu().ptx) == ["rsqrt.approx.f32"]


@pytest.mark.parametrize("pair", [(0.0, -0.0), (-0.0, 0.0), (np.nan, 1.0), (1.0, np.nan)])
def test_extrema_order_zeros_and_keep_nans(pair):
    assert {"max.NaN.f32", "min.NaN.f32"} <= instructions("extrema")
    *found, sizes = gpu()(*pair, *pair, np.array([[0, -0.0], [-2, 3]], "f2"), name="extrema")
    assert str([*map(float, found)]) == str([0.0, -0.0] * 2 if 0 in pair else [np.nan] * 4)
    assert sizes.tobytes() == np.array([[0, 0], [2, 3]], "f2").tobytes()


def test_atomic_sums_keep_subnormals():
    assert {"atom.global.add.f32", "atom.relaxed.gpu.global.cas.b32"} <= instructions("sums")
    least = np.finfo("f4").smallest_subnormal
    for term in (least, np.float32(0), np.float32(3)):
        total, old = np.zeros((), "f4"), np.ones(100, "f4")
        gpu()(np.full(100, term), total, old, name="sums")
        assert [*sorted(old), total] == [k * term for k in range(101)]


def test_flushing_cannot_change_a_sum_with_a_large_term():
    def flushed(x):
        return np.where(abs(x) < np.finfo("f4").tiny, 0 * x, x)

    def around(x):
        return (np.float32(x).view("i4") + np.arange(-4, 5, dtype="i4")).view("f4")

    (bits,) = re.findall(r"setp\.\w+\.f32\s.*, 0f(\w{8});", gpu().kernels_of("sums"))
    threshold = np.uint32(int(bits, 16)).view("f4")
    totals = np.concatenate([around(s * 2.0**k) for k in range(-130, -95) for s in (1, -1)])
    for least, is_exact in ((threshold, True), (threshold / 2, False)):
        terms = around(least)[4:, None]
        assert (flushed(flushed(totals) + terms) == totals + terms).all() == is_exact
