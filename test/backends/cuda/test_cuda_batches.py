"""Batches of derivatives: one element's work is one thread's."""

import re
from pathlib import Path

import numpy as np
import pytest
from cuda_support import ANY, Emulated, batch, caller, random, request, with_constants

from enzyme_mlir import Error

ENSEMBLE = Path(__file__).parents[3] / "examples" / "lorenz96_ensemble.mlir"

COUNTED = with_constants("""
func.func private @f(%x: TYPE, %n: index) -> TYPE {
  %r = scf.for %i = %c0 to %n step %c1 iter_args(%a = %x) -> TYPE {
    %s = math.sin %a : TYPE
    %p = arith.addf %s, %x : TYPE
    scf.yield %p : TYPE
  }
  return %r : TYPE
}
""")

# In place, and for as long as the data say.
RELAX = with_constants("""
func.func private @f(%x: memref<2xf64>) {
  %limit = arith.constant 40.0 : f64
  scf.while : () -> () {
    %a = memref.load %x[%c0] : memref<2xf64>
    %more = arith.cmpf olt, %a, %limit : f64
    scf.condition(%more)
  } do {
    %a = memref.load %x[%c0] : memref<2xf64>
    %b = memref.load %x[%c1] : memref<2xf64>
    %s = math.cos %a : f64
    %q = arith.mulf %s, %s : f64
    %p = arith.mulf %q, %b : f64
    %t = arith.addf %a, %p : f64
    %u = arith.addf %t, %b : f64
    memref.store %u, %x[%c0] : memref<2xf64>
    scf.yield
  }
  return
}
""")

LOOKUP = with_constants("""
func.func private @f(%table: memref<SIZExf64>, %k: index, %x: f64) -> f64 {
  %a = memref.load %table[%k] : memref<SIZExf64>
  %b = memref.load %table[%c0] : memref<SIZExf64>
  %p = arith.mulf %a, %x : f64
  %s = math.sin %p : f64
  %y = arith.subf %s, %b : f64
  return %y : f64
}
""")


def gradients(type_, count):
    many = f"tensor<?x{type_}>"
    gradient = request("autodiff", "f", "active const", "activenoneed")
    return (
        COUNTED.replace("TYPE", type_)
        + caller("one", gradient, [type_, "index", type_], [type_])
        + caller("main", batch("one", ANY), [many, count, many], [many])
    )


def test_the_ensemble_is_one_kernel_without_spills():
    gpu = Emulated(ENSEMBLE)
    assert re.findall(r"(\d+) bytes (?:stack frame|spill \w+)", gpu.report) == ["0"] * 3
    gpu.agrees(8 * random(101, 8), np.eye(8).reshape(4, 2, 8), 30, name="jacobians")
    assert gpu.threads == [384]


@pytest.mark.parametrize("type_", ["f64", "f32"])
def test_a_counted_tape_is_sized_by_the_host(type_):
    gpu, dtype = Emulated(gradients(type_, "index")), np.dtype(f"f{int(type_[1:]) // 8}")
    for size, steps in [(0, 3), (1, 0), (129, 1), (1000, 301)]:
        x = random(size, dtype=dtype)
        gpu.agrees(x, steps, x[::-1].copy(), rtol=1e-10 if type_ == "f64" else 1e-3)
        assert len(gpu.threads) == (size > 0)


def test_long_tapes_get_fewer_threads_and_then_an_error():
    gpu, x = Emulated(gradients("f64", "index"), memory=1 << 20), random(400)
    gpu.agrees(x, 400, x)
    assert gpu.threads == [128]
    with pytest.raises(Error, match=r"cannot allocate \d+ bytes: .* out of memory"):
        gpu(x, 4000, x)


def test_ragged_tapes_are_counted_once_and_exactly():
    source, x, steps = gradients("f64", "tensor<?xindex>"), random(128), np.arange(128) * 7
    gpu = Emulated(source)
    gpu.agrees(x, steps, x)
    assert [x.kernel for x in gpu.device.launches] == ["k0_main_dry_run", "k0_main"]
    header = 2
    assert gpu.device.launches[-1].scratch == 8 * (steps.max() + 1 + header)
    assert "fma" not in gpu.ptx.split(".entry k0_main_dry_run")[1].split(".entry")[0]


def test_a_small_static_tape_needs_no_memory():
    source = gradients("f64", "index").replace("to %n", "to %c5").replace("math.sin", "math.exp")
    gpu = Emulated(source.replace("%c0 =", "%c5 = arith.constant 5 : index %c0 ="))
    assert "0 bytes stack frame" in gpu.report
    assert gpu.ptx.count("st.global") == 1


def test_a_dry_run_leaves_no_trace_in_updated_buffers():
    source = RELAX
    for width, shadow in ((1, "2xf64>"), (3, "3x2xf64>")):
        gradient = request("autodiff", "f", "dup", width=width)
        source += caller(f"one{width}", gradient, ["memref<2xf64>", f"memref<{shadow}"])
        many = ["memref<?x2xf64>", f"memref<?x{shadow}"]
        source += caller(f"main{width}", batch(f"one{width}", ANY), many)
    gpu = Emulated(source)
    for name, lanes in (("main1", ()), ("main3", (3,))):
        gpu.agrees(random(150, 2), random(150, *lanes, 2), name=name, rtol=1e-8)
        assert gpu.threads == [256, 256]


@pytest.mark.parametrize(
    ("size", "width", "sizes"), [("5", 1, [5]), ("50", 2, [50]), ("?", 1, [3, 1024, 1025])]
)
def test_a_shared_gradient_is_summed_by_block_and_then_atomically(size, width, sizes):
    lanes, wide = ((width,), f"{width}x") if width > 1 else ((), "")
    tables = [f"memref<{size}xf64>", f"memref<{wide}{size}xf64>"]
    seed = f"tensor<{wide}f64>" if lanes else "f64"
    gradient = request("autodiff", "f", "dup const const", "activenoneed", width)
    many = ["tensor<?xindex>", "tensor<?xf64>", f"tensor<?x{wide}f64>"]
    gpu = Emulated(
        LOOKUP.replace("SIZE", size)
        + caller("one", gradient, [*tables, "index", "f64", seed])
        + caller("main", batch("one", ANY), [*tables, *many]),
        max_blocks=2,
    )
    assert "ld.shared" in gpu.ptx
    assert re.search(r"(atom|red)\S*\.global\S*\.add\.f64", gpu.ptx)
    for n in sizes:
        keys = np.arange(700) * 7 % n
        gpu.agrees(random(n), random(*lanes, n), keys, random(700), random(700, *lanes))
        assert gpu.threads == [256]


def test_elements_that_depend_on_each_other_run_in_order():
    gpu = Emulated(
        """func.func private @f(%total: memref<f64>, %x: f64) -> f64 {
          %old = memref.load %total[] : memref<f64>
          %new = arith.addf %old, %x : f64
          memref.store %new, %total[] : memref<f64>
          return %new : f64
        }"""
        + caller("main", batch("f", ANY), ["memref<f64>", "tensor<?xf64>"], ["tensor<?xf64>"])
    )
    np.testing.assert_allclose(gpu(np.zeros(()), random(300)), np.cumsum(random(300)))
    assert gpu.threads == [1]


def test_all_dimensions_of_a_batch_are_one_grid():
    tangent = request("fwddiff", "f", "dup const", "dupnoneed", 3)
    many = ["tensor<?x7xf64>", "tensor<?x7x3xf64>"]
    gpu = Emulated(
        COUNTED.replace("TYPE", "f64")
        + caller("one", tangent, ["f64", "tensor<3xf64>", "index"], ["tensor<3xf64>"])
        + caller("main", batch("one", ANY, 7), [*many, "index"], many[1:])
    )
    gpu.agrees(random(20, 7), random(20, 7, 3), 4)
    assert gpu.threads == [256]
    with pytest.raises(Error, match=r"<string>:\d+:\d+: .* differ in their number of elements"):
        gpu(random(20, 7), random(21, 7, 3), 4)


def test_each_thread_has_its_own_large_temporaries():
    source = with_constants("""
    func.func private @f(%x: tensor<?xf64>) -> f64 {
      %s = math.sin %x : tensor<?xf64>
      %r = scf.for %i = %c0 to %c3 step %c1 iter_args(%a = %s) -> tensor<?xf64> {
        %p = arith.mulf %a, %s : tensor<?xf64>
        %q = math.cos %p : tensor<?xf64>
        scf.yield %q : tensor<?xf64>
      }
      %zero = arith.constant dense<0.0> : tensor<f64>
      %sum = linalg.reduce { arith.addf } ins(%r : tensor<?xf64>) outs(%zero : tensor<f64>)
          dimensions = [0]
      %y = tensor.extract %sum[] : tensor<f64>
      return %y : f64
    }
    """)
    gradient = request("autodiff", "f", "active", "activenoneed")
    rows = "tensor<?x?xf64>"
    gpu = Emulated(
        source
        + caller("one", gradient, ["tensor<?xf64>", "f64"], ["tensor<?xf64>"])
        + caller("main", batch("one", ANY), [rows, "tensor<?xf64>"], [rows])
    )
    gpu.agrees(random(200, 37), random(200))
    # The first element runs ahead, to find the shape of the results.
    assert 256 in gpu.threads
    assert len(gpu.threads) < 200
    assert gpu(random(0, 37), random(0)).size == 0


def test_buffers_that_swap_between_an_argument_and_a_temporary():
    source = with_constants("""
    func.func private @f(%x: memref<f64>, %n: index) -> f64 {
      %spare = memref.alloc() : memref<f64>
      %r:2 = scf.for %i = %c0 to %n step %c1 iter_args(%a = %x, %b = %spare)
          -> (memref<f64>, memref<f64>) {
        %old = memref.load %a[] : memref<f64>
        %new = math.cos %old : f64
        memref.store %new, %b[] : memref<f64>
        scf.yield %b, %a : memref<f64>, memref<f64>
      }
      %y = memref.load %r#0[] : memref<f64>
      memref.dealloc %spare : memref<f64>
      return %y : f64
    }
    """)
    gradient = request("autodiff", "f", "dup const", "activenoneed")
    gpu = Emulated(
        source
        + caller("one", gradient, ["memref<f64>", "memref<f64>", "index", "f64"])
        + caller("main", batch("one", ANY), [*["memref<?xf64>"] * 2, "tensor<?xindex>", "f64"])
    )
    gpu.agrees(random(200), random(200) / 2, np.arange(200) % 40, 1.5)
    assert set(gpu.threads) == {256}


def test_complex_numbers_branches_and_calls():
    source = """
    func.func private @square(%z: complex<f64>) -> complex<f64> attributes {no_inline} {
      %p = complex.mul %z, %z : complex<f64>
      return %p : complex<f64>
    }
    func.func private @f(%z: complex<f64>, %c: complex<f64>) -> complex<f64> {
      %re = complex.re %z : complex<f64>
      %im = complex.im %z : complex<f64>
      %above = arith.cmpf ogt, %re, %im : f64
      cf.cond_br %above, ^square, ^done(%z : complex<f64>)
    ^square:
      %p = func.call @square(%z) : (complex<f64>) -> complex<f64>
      cf.br ^done(%p : complex<f64>)
    ^done(%w: complex<f64>):
      %e = complex.exp %w : complex<f64>
      %y = complex.mul %e, %c : complex<f64>
      return %y : complex<f64>
    }"""
    one, many = "complex<f64>", "tensor<200xcomplex<f64>>"
    gpu = Emulated(
        source
        + caller("one", request("autodiff", "f", "active const", "activenoneed"), [one] * 3, [one])
        + caller("main", batch("one", 200), [many, one, many], [many])
    )
    z = random(200) + 1j * random(200)[::-1]
    gpu.agrees(z, 2 - 1j, z.conj())


def test_a_failed_check_in_a_thread_is_located():
    source = """func.func private @f(%x: f64) -> f64 {
      %zero = arith.constant 0.0 : f64
      %ok = arith.cmpf ogt, %x, %zero : f64
      cf.assert %ok, "not \\"positive\\""
      %y = math.log %x : f64
      return %y : f64
    }"""
    gpu = Emulated(source + caller("main", batch("f", 300), *[["tensor<300xf64>"]] * 2))
    with pytest.raises(Error, match='<string>:4:7: error: not "positive"'):
        gpu(random(300) - 0.21)
    gpu.agrees(random(300))
