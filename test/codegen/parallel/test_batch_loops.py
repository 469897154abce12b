"""Long batches, whose elements run in step where that pays."""

import re

import numpy as np
import pytest
from pinning import vector_registers

import enzyme_mlir

RNG = np.random.default_rng(0)
DYNAMIC = -(1 << 63)


@pytest.fixture(scope="module", autouse=True)
def wide_registers():
    with vector_registers(512):
        yield


def batched(element, operands, results, size=DYNAMIC):
    return enzyme_mlir.compile(element + batch_of("element", "f", operands, results, size))


def batch_of(element, name, operands, results, size=DYNAMIC):
    """Return a function that batches `element`. In the types, `N` stands for the batch's extent."""
    extent = "?" if size == DYNAMIC else str(size)
    operands, results = ([x.replace("N", extent) for x in side] for side in (operands, results))
    names, made = [f"%a{k}" for k in range(len(operands))], [f"%r{k}" for k in range(len(results))]
    parameters = ", ".join(map(": ".join, zip(names, operands, strict=True)))
    return f"""
    func.func @{name}({parameters}) -> ({", ".join(results)}) {{
      {", ".join(made)} = enzyme.batch @{element}({", ".join(names)})
          {{batch_shape = array<i64: {size}>}} : ({", ".join(operands)}) -> ({", ".join(results)})
      return {", ".join(made)} : {", ".join(results)}
    }}"""


LOOK_UP = """
func.func private @element(%table: tensor<?x3xf64>, %k: index, %x: f64) -> (tensor<3xf64>, f64) {
  %zero = arith.constant 0.0 : f64
  %row = tensor.extract_slice %table[%k, 0] [1, 3] [1, 1] : tensor<?x3xf64> to tensor<3xf64>
  %is_positive = arith.cmpf ogt, %x, %zero : f64
  %r = scf.if %is_positive -> tensor<3xf64> {
    %root = math.sqrt %x : f64
    %roots = tensor.splat %root : tensor<3xf64>
    %scaled = arith.mulf %row, %roots : tensor<3xf64>
    scf.yield %scaled : tensor<3xf64>
  } else {
    scf.yield %row : tensor<3xf64>
  }
  %square = arith.mulf %x, %x : f64
  return %r, %square : tensor<3xf64>, f64
}"""


@pytest.mark.parametrize("size", [DYNAMIC, 70, 1003])
def test_indices_and_a_branch(size):
    operands = ["tensor<?x3xf64>", "tensor<Nxindex>", "tensor<Nxf64>"]
    program = batched(LOOK_UP, operands, ["tensor<Nx3xf64>", "tensor<Nxf64>"], size)
    for n in (0, 3, 8, 21, 100_003) if size == DYNAMIC else (size,):
        table, k, x = RNG.random((5, 3)), RNG.integers(0, 5, n), RNG.normal(size=n)
        rows, squares = program["f"](table, k, x)
        assert np.array_equal(rows, table[k] * np.sqrt(np.where(x > 0, x, 1))[:, None])
        assert np.array_equal(squares, x * x)
    assert "llvm.sqrt.v8f64" in program.text("llvm")


def test_a_guarded_access_is_not_run_for_other_elements():
    element = """func.func private @element(%table: tensor<?xf64>, %k: index, %ok: i1) -> f64 {
      %r = scf.if %ok -> f64 {
        %v = tensor.extract %table[%k] : tensor<?xf64>
        scf.yield %v : f64
      } else {
        %zero = arith.constant 0.0 : f64
        scf.yield %zero : f64
      }
      return %r : f64
    }"""
    operands = ["tensor<?xf64>", "tensor<Nxindex>", "tensor<Nxi1>"]
    ok, table = RNG.random(50_000) < 0.5, np.array([1.0, 2.0])
    found = batched(element, operands, ["tensor<Nxf64>"])["f"](table, np.where(ok, 1, 1 << 40), ok)
    assert np.array_equal(found, 2.0 * ok)


def test_shared_weights():
    element = """func.func private @element(%w: tensor<12x40xf64>, %b: tensor<12xf64>,
        %x: tensor<40xf64>) -> tensor<12xf64> {
      %y = linalg.matvec ins(%w, %x : tensor<12x40xf64>, tensor<40xf64>)
          outs(%b : tensor<12xf64>) -> tensor<12xf64>
      return %y : tensor<12xf64>
    }"""
    operands = ["tensor<12x40xf64>", "tensor<12xf64>", "tensor<Nx40xf64>"]
    f = batched(element, operands, ["tensor<Nx12xf64>"])["f"]
    w, b, x = RNG.random((12, 40)), RNG.random(12), RNG.random((1003, 40))
    together = f(w, b, x)
    np.testing.assert_allclose(together, x @ w.T + b)
    assert np.array_equal(together[:15], f(w, b, x[:15]))


def test_a_tape_for_each_element():
    element = """func.func private @power(%x: f64, %n: index) -> f64 {
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %r = scf.for %i = %c0 to %n step %c1 iter_args(%p = %x) -> f64 {
        %q = arith.mulf %p, %x : f64
        scf.yield %q : f64
      }
      return %r : f64
    }
    func.func private @element(%x: f64, %n: index) -> f64 {
      %one = arith.constant 1.0 : f64
      %d = enzyme.autodiff @power(%x, %n, %one) {
        activity = [#enzyme<activity enzyme_active>, #enzyme<activity enzyme_const>],
        ret_activity = [#enzyme<activity enzyme_activenoneed>]
      } : (f64, index, f64) -> f64
      return %d : f64
    }"""
    x = RNG.random(20_003)
    for kind, n in (("index", 9), ("tensor<Nxindex>", RNG.integers(0, 20, len(x)))):
        f = batched(element, ["tensor<Nxf64>", kind], ["tensor<Nxf64>"])["f"]
        np.testing.assert_allclose(f(x, n), (n + 1) * x**n)


def test_results_too_large_for_the_caches():
    element = """
    func.func private @element(%x: f32) -> (tensor<2x3xf64>, f32, tensor<2xf32>) {
      %factors = arith.constant dense<[[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]]> : tensor<2x3xf64>
      %long = arith.extf %x : f32 to f64
      %longs = tensor.splat %long : tensor<2x3xf64>
      %block = arith.mulf %longs, %factors : tensor<2x3xf64>
      %minus = arith.negf %x : f32
      %pair = tensor.from_elements %x, %minus : tensor<2xf32>
      return %block, %minus, %pair : tensor<2x3xf64>, f32, tensor<2xf32>
    }"""
    results = ["tensor<Nx2x3xf64>", "tensor<Nxf32>", "tensor<Nx2xf32>"]
    program = batched(element, ["tensor<Nxf32>"], results)
    assert "!nontemporal" in program.text("llvm")
    for n in (1003, 600_005):
        x = RNG.random(n, np.float32)
        block, minus, pair = program["f"](x)
        assert np.array_equal(block, x[:, None, None] * np.arange(1.0, 7).reshape(2, 3))
        assert np.array_equal(minus, -x)
        assert np.array_equal(pair, np.stack([x, -x], 1))


UNLIKE = """
// The distance from each of 50 centres, by the largest coordinate.
func.func private @distances(%centres: tensor<50x6xf32>, %x: tensor<6xf32>) -> tensor<50xf32> {
  %zeros = arith.constant dense<0.0> : tensor<50xf32>
  %r = linalg.generic {
    indexing_maps = [affine_map<(c, j) -> (c, j)>, affine_map<(c, j) -> (j)>,
                     affine_map<(c, j) -> (c)>],
    iterator_types = ["parallel", "reduction"]
  } ins(%centres, %x : tensor<50x6xf32>, tensor<6xf32>) outs(%zeros : tensor<50xf32>) {
  ^bb0(%a: f32, %b: f32, %most: f32):
    %gap = arith.subf %a, %b : f32
    %size = math.absf %gap : f32
    %more = arith.maximumf %most, %size : f32
    linalg.yield %more : f32
  } -> tensor<50xf32>
  return %r : tensor<50xf32>
}
func.func private @product(%w: tensor<20x16xi32>, %x: tensor<3x20xi32>) -> tensor<3x16xi32> {
  %zeros = arith.constant dense<0> : tensor<3x16xi32>
  %r = linalg.matmul ins(%x, %w : tensor<3x20xi32>, tensor<20x16xi32>)
      outs(%zeros : tensor<3x16xi32>) -> tensor<3x16xi32>
  return %r : tensor<3x16xi32>
}
func.func private @sorted(%p: tensor<2xi64>) -> tensor<2xi64> {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %a = tensor.extract %p[%c0] : tensor<2xi64>
  %b = tensor.extract %p[%c1] : tensor<2xi64>
  %is_wrong = arith.cmpi sgt, %a, %b : i64
  %r = scf.if %is_wrong -> tensor<2xi64> {
    %half = tensor.insert %b into %p[%c0] : tensor<2xi64>
    %both = tensor.insert %a into %half[%c1] : tensor<2xi64>
    scf.yield %both : tensor<2xi64>
  } else {
    scf.yield %p : tensor<2xi64>
  }
  return %r : tensor<2xi64>
}
func.func private @turned(%m: tensor<2x2xf64>, %wanted: i1) -> tensor<2x2xf64> {
  %r = scf.if %wanted -> tensor<2x2xf64> {
    %t = linalg.transpose ins(%m : tensor<2x2xf64>) outs(%m : tensor<2x2xf64>) permutation = [1, 0]
    scf.yield %t : tensor<2x2xf64>
  } else {
    scf.yield %m : tensor<2x2xf64>
  }
  return %r : tensor<2x2xf64>
}"""
UNLIKE_TYPES = {
    "distances": ["50x6xf32", "Nx6xf32", "Nx50xf32"],
    "product": ["20x16xi32", "Nx3x20xi32", "Nx3x16xi32"],
    "sorted": ["Nx2xi64", "Nx2xi64"],
    "turned": ["Nx2x2xf64", "Nxi1", "Nx2x2xf64"],
}


@pytest.mark.parametrize(("vector_bits", "lanes"), [(512, 8), (128, 2)])
def test_other_shared_matrices_branches_and_large_results(vector_bits, lanes):
    source = UNLIKE
    for name, shapes in UNLIKE_TYPES.items():
        *operands, result = (f"tensor<{x}>" for x in shapes)
        source += batch_of(name, f"all_{name}", operands, [result])
    with vector_registers(vector_bits):
        program = enzyme_mlir.compile(source)
        widths = re.findall(r"vectorized batch by (\d+)", program.text("remarks"))
    assert list(map(int, widths)) == [16, 16, lanes, lanes]
    centres, x = RNG.random((50, 6), np.float32), RNG.random((1003, 6), np.float32)
    assert np.array_equal(program["all_distances"](centres, x), abs(centres - x[:, None]).max(2))
    w, x = RNG.integers(-9, 9, (20, 16), np.int32), RNG.integers(-9, 9, (103, 3, 20), np.int32)
    assert np.array_equal(program["all_product"](w, x), x @ w)
    n = 2_100_003 if vector_bits == 512 else 21  # Only the wide registers fill cache lines.
    pairs = RNG.integers(0, 99, (n, 2))
    wanted = np.stack([np.minimum(*pairs.T), np.maximum(*pairs.T)], 1)
    assert np.array_equal(program["all_sorted"](pairs), wanted)
    m, wanted = RNG.random((n // 2, 2, 2)), RNG.random(n // 2) < 0.5
    turned = np.where(wanted[:, None, None], m.transpose(0, 2, 1), m)
    assert np.array_equal(program["all_turned"](m, wanted), turned)
