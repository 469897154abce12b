"""Long reductions on vectors, and terms that several generics share."""

import re

import numpy as np
import pytest

import enzyme_mlir

SIZES = [0, 5, 64, 1003, 300_007]
RNG = np.random.default_rng(0)


def reduction(body, cell="f64", rows=False):
    """Compile a function that folds `%x` into `%acc` along the last dimension."""
    loops, kept = ("i, j", "i") if rows else ("j", "")
    result = f"tensor<{'?x' * rows}{cell}>"
    source = f"tensor<{'?x' * rows}?x{cell}>"
    return enzyme_mlir.compile(f"""func.func @f(%xs: {source}, %init: {result}) -> {result} {{
      %r = linalg.generic {{
        indexing_maps = [affine_map<({loops}) -> ({loops})>, affine_map<({loops}) -> ({kept})>],
        iterator_types = [{'"parallel", ' * rows}"reduction"]
      }} ins(%xs : {source}) outs(%init : {result}) {{
      ^bb0(%x: {cell}, %acc: {cell}):
        {body}
        linalg.yield %next : {cell}
      }} -> {result}
      return %r : {result}
    }}""")["f"]


@pytest.mark.parametrize(
    ("name", "cell", "dtype", "reference"),
    [
        ("maximumf", "f64", np.float64, np.maximum),
        ("minnumf", "f32", np.float32, np.fmin),
        ("minsi", "i32", np.int32, np.minimum),
        ("addi", "i8", np.int8, np.add),
    ],
)
def test_folds_that_are_exact_in_any_order(name, cell, dtype, reference):
    f = reduction(f"%next = arith.{name} %acc, %x : {cell}", cell)
    for n in SIZES:
        x = RNG.uniform(-100, 100, n).astype(dtype)
        assert f(x, np.array(3, dtype)) == reference.reduce(x, initial=3, dtype=dtype)
    if cell[0] == "f":
        x[1234] = np.nan
        np.testing.assert_equal(f(x, np.array(3, dtype)), reference.reduce(x, initial=3))


def test_maximum_of_each_row():
    f = reduction("%next = arith.maximumf %x, %acc : f64", rows=True)
    for shape in [(0, 9), (3, 0), (7, 50), (300, 1001)]:
        x, init = RNG.normal(size=shape), RNG.normal(size=shape[0])
        assert np.array_equal(f(x, init), np.maximum(x.max(axis=1, initial=-9), init))


def test_a_sum_of_costly_terms_keeps_its_order():
    f = reduction("%e = math.exp %x : f64 %next = arith.addf %acc, %e : f64")
    exp = enzyme_mlir.compile("""func.func @f(%x: tensor<?xf64>) -> tensor<?xf64> {
      %r = math.exp %x : tensor<?xf64>
      return %r : tensor<?xf64>
    }""")["f"]
    for n in SIZES:
        x = RNG.normal(size=n)
        assert f(x, np.array(0.25)) == np.cumsum(np.append(0.25, exp(x)))[-1]


def test_a_sum_that_may_be_reordered():
    f = reduction("%next = arith.addf %acc, %x fastmath<reassoc> : f64")
    for n in SIZES:
        x = RNG.random(n)
        assert f(x, np.array(0.25)) == pytest.approx(0.25 + x.sum(), rel=1e-13)


LOG_SUM_EXP = """
func.func private @primal(%x: tensor<?xf64>) -> f64 {
  %lowest = arith.constant dense<0xFFF0000000000000> : tensor<f64>
  %zero = arith.constant dense<0.0> : tensor<f64>
  %max = linalg.reduce { arith.maximumf }
      ins(%x : tensor<?xf64>) outs(%lowest : tensor<f64>) dimensions = [0]
  %shift = tensor.extract %max[] : tensor<f64>
  %sum = linalg.reduce ins(%x : tensor<?xf64>) outs(%zero : tensor<f64>) dimensions = [0]
    (%element: f64, %partial: f64) {
      %shifted = arith.subf %element, %shift : f64
      %term = math.exp %shifted : f64
      %next = arith.addf %partial, %term : f64
      linalg.yield %next : f64
    }
  %total = tensor.extract %sum[] : tensor<f64>
  %log = math.log %total : f64
  return %log : f64
}
func.func @gradient(%x: tensor<?xf64>, %seed: f64) -> tensor<?xf64> {
  %dx = enzyme.autodiff @primal(%x, %seed) {
    activity = [#enzyme<activity enzyme_active>],
    ret_activity = [#enzyme<activity enzyme_activenoneed>]
  } : (tensor<?xf64>, f64) -> tensor<?xf64>
  return %dx : tensor<?xf64>
}"""


def test_an_adjoint_shares_its_exponentials_and_finds_the_first_maximum():
    program = enzyme_mlir.compile(LOG_SUM_EXP)
    for n in SIZES[1:]:
        for x in (RNG.integers(0, 40, n) / 8, np.linspace(0, 1, n), np.zeros(n)):
            expected = np.exp(x) / np.exp(x).sum()
            expected[np.argmax(x)] -= 1
            np.testing.assert_allclose(program["gradient"](x, 1.0), expected, rtol=1e-9)
    functions = program.text("llvm").split("\ndefine ")
    assert sum(bool(re.search(r"call .*@(enzyme\.exp|llvm\.fma)", x)) for x in functions) <= 2
