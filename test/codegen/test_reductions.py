"""Long reductions on vectors, and terms that several generics share."""

import re

import numpy as np
import pytest

import enzyme_mlir

SIZES = [0, 5, 64, 1003, 300_007]
RNG = np.random.default_rng(0)


def reduction(body, element="f64", rows=False):
    """Compile a function that folds `%x` into `%acc` along the last dimension."""
    loops, kept = ("i, j", "i") if rows else ("j", "")
    result = f"tensor<{'?x' * rows}{element}>"
    source = f"tensor<{'?x' * rows}?x{element}>"
    return enzyme_mlir.compile(f"""func.func @f(%xs: {source}, %init: {result}) -> {result} {{
      %r = linalg.generic {{
        indexing_maps = [affine_map<({loops}) -> ({loops})>, affine_map<({loops}) -> ({kept})>],
        iterator_types = [{'"parallel", ' * rows}"reduction"]
      }} ins(%xs : {source}) outs(%init : {result}) {{
      ^bb0(%x: {element}, %acc: {element}):
        {body}
        linalg.yield %next : {element}
      }} -> {result}
      return %r : {result}
    }}""")["f"]


@pytest.mark.parametrize(
    ("name", "element", "dtype", "reference"),
    [
        ("maximumf", "f64", np.float64, np.maximum),
        ("minnumf", "f32", np.float32, np.fmin),
        ("minsi", "i32", np.int32, np.minimum),
        ("addi", "i8", np.int8, np.add),
    ],
)
def test_folds_that_are_exact_in_any_order(name, element, dtype, reference):
    f = reduction(f"%next = arith.{name} %acc, %x : {element}", element)
    for n in SIZES:
        x = RNG.uniform(-100, 100, n).astype(dtype)
        assert f(x, np.array(3, dtype)) == reference.reduce(x, initial=3, dtype=dtype)
    if element[0] == "f":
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


POSITIONS = """
!v = tensor<?xf64>
#fold = {
  indexing_maps = [affine_map<(i) -> (i)>, affine_map<(i) -> ()>, affine_map<(i) -> ()>],
  iterator_types = ["reduction"]
}
func.func @f(%xs: !v, %init: tensor<f64>) -> (tensor<f64>, tensor<index>, tensor<f64>) {
  %none = arith.constant dense<-1> : tensor<index>
  %best = linalg.reduce { arith.FOLD } ins(%xs : !v) outs(%init : tensor<f64>) dimensions = [0]
  %r:2 = linalg.generic #fold ins(%xs : !v) outs(%none, %init : tensor<index>, tensor<f64>) {
  ^bb0(%x: f64, %winner: index, %old: f64):
    %new = arith.FOLD %old, %x : f64
    %i = linalg.index 0 : index
    %c = arith.cmpf TEST : f64
    %next = arith.select %c, SIDES : index
    linalg.yield %next, %new : index, f64
  } -> (tensor<index>, tensor<f64>)
  return %best, %r#0, %r#1 : tensor<f64>, tensor<index>, tensor<f64>
}"""


@pytest.mark.parametrize(
    ("name", "test", "sides", "fold", "moves"),
    [
        ("maximumf", "oeq, %new, %old", "%winner, %i", np.maximum, lambda x, old, new: new != old),
        ("minnumf", "olt, %new, %old", "%i, %winner", np.fmin, lambda x, old, new: new < old),
        ("maximumf", "oeq, %new, %x", "%i, %winner", np.maximum, lambda x, old, new: new == x),
    ],
)
def test_positions_that_follow_a_fold(name, test, sides, fold, moves):
    source = POSITIONS.replace("FOLD", name).replace("TEST", test).replace("SIDES", sides)
    f = enzyme_mlir.compile(source)["f"]
    for n in [*SIZES, 4112, 8192]:
        ties, holed = RNG.integers(-3000, 3000, n) / 8, RNG.normal(size=n)
        holed[n // 3 :][:1] = np.nan
        for x in (ties, holed, np.linspace(-1, 1, n), np.zeros(n)):
            for init in (0.0, 1e9, -1e9):
                running = fold.accumulate(np.append(init, x))
                winner = max(np.flatnonzero(moves(x, running[:-1], running[1:]))[-1:], default=-1)
                np.testing.assert_equal(f(x, np.array(init)), (running[-1], winner, running[-1]))


def test_only_a_dead_input_is_overwritten():
    program = enzyme_mlir.compile("""!v = tensor<?xf64>
    func.func private @over_sum(%x: !v) -> !v {
      %zero = arith.constant dense<0.0> : tensor<f64>
      %sum = linalg.reduce { arith.addf } ins(%x : !v) outs(%zero : tensor<f64>) dimensions = [0]
      %total = tensor.extract %sum[] : tensor<f64>
      %c0 = arith.constant 0 : index
      %n = tensor.dim %x, %c0 : !v
      %totals = tensor.splat %total[%n] : !v
      %r = arith.divf %x, %totals : !v
      return %r : !v
    }
    func.func @f(%x: !v) -> (!v, !v) {
      %e = math.exp %x : !v
      %view = tensor.extract_slice %e[1] [400] [1] : !v to tensor<400xf64>
      %soft = func.call @over_sum(%e) : (!v) -> !v
      %kept = tensor.cast %view : tensor<400xf64> to !v
      return %soft, %kept : !v, !v
    }""")
    x = RNG.normal(size=500)
    soft, kept = program["f"](x)
    np.testing.assert_allclose(soft, np.exp(x) / np.exp(x).sum())
    np.testing.assert_allclose(kept, np.exp(x[1:401]))


ROW_SUMS = """
!rows = tensor<?x?xf64>
!v = tensor<?xf64>
#element = affine_map<(i, j) -> (i, j)>
#row = affine_map<(i, j) -> (i)>
#sum = {indexing_maps = [#element, #row, #row], iterator_types = ["parallel", "reduction"]}
func.func @f(%x: !rows, %c: !v) -> (!v, !v) {
  %c0 = arith.constant 0 : index
  %n = tensor.dim %c, %c0 : !v
  %start = arith.constant START : f64
  %starts = tensor.splat %start[%n] : !v
  %sums = linalg.generic #sum ins(%x, %c : !rows, !v) outs(%starts : !v) {
  ^bb0(%element: f64, %unused: f64, %total: f64):
    %e = math.exp %element : f64
    %next = arith.addf %total, %e : f64
    linalg.yield %next : f64
  } -> !v
  %scaled = linalg.generic #sum ins(%x, %c : !rows, !v) outs(%sums : !v) {
  ^bb0(%element: f64, %factor: f64, %total: f64):
    %e = math.exp %element : f64
    %term = arith.mulf %e, FACTOR fastmath<reassoc> : f64
    %next = arith.addf %term, %total fastmath<reassoc> : f64
    linalg.yield %next : f64
  } -> !v
  return %sums, %scaled : !v, !v
}"""


@pytest.mark.parametrize(
    ("start", "factor"), [(0.0, "%factor"), (2.0, "%factor"), (0.0, "%element")]
)
def test_a_sum_of_scaled_terms(start, factor):
    f = enzyme_mlir.compile(ROW_SUMS.replace("START", str(start)).replace("FACTOR", factor))["f"]
    for columns in (0, 1, 50):
        x, c = RNG.random((3, columns)), np.array([0.5, 3.0, np.inf])
        sums = start + np.exp(x).sum(axis=1)
        terms = np.exp(x) * (x if factor == "%element" else c[:, None])
        np.testing.assert_allclose(f(x, c), [sums, sums + terms.sum(axis=1)])


SEARCHES = """
#search = {
  indexing_maps = [affine_map<(i) -> (i)>, affine_map<(i) -> ()>, affine_map<(i) -> ()>],
  iterator_types = ["reduction"]
}
func.func @two_largest(%xs: memref<?xf32>, %a: memref<f32>, %b: memref<f32>) {
  linalg.generic #search ins(%xs : memref<?xf32>) outs(%a, %b : memref<f32>, memref<f32>) {
  ^bb0(%x: f32, %first: f32, %second: f32):
    %winner = arith.maximumf %first, %x : f32
    %loser = arith.minimumf %first, %x : f32
    %runner_up = arith.maximumf %second, %loser : f32
    linalg.yield %winner, %runner_up : f32, f32
  }
  return
}
func.func @first_above(%xs: memref<?xi16>, %limit: i16, %a: memref<i64>, %b: memref<i16>) {
  %zero = arith.constant 0 : i64
  linalg.generic #search ins(%xs : memref<?xi16>) outs(%a, %b : memref<i64>, memref<i16>) {
  ^bb0(%x: i16, %position: i64, %found: i16):
    %is_open = arith.cmpi slt, %position, %zero : i64
    %is_above = arith.cmpi sgt, %x, %limit : i16
    %takes = arith.andi %is_open, %is_above : i1
    %index = linalg.index 0 : index
    %i = arith.index_cast %index : index to i64
    %next = arith.select %takes, %i, %position : i64
    %number = arith.select %takes, %x, %found : i16
    linalg.yield %next, %number : i64, i16
  }
  return
}
func.func @less_logarithms(%xs: memref<?xf64>, %total: memref<f64>) {
  linalg.reduce ins(%xs : memref<?xf64>) outs(%total : memref<f64>) dimensions = [0]
    (%x: f64, %partial: f64) {
      %term = math.log %x : f64
      %next = arith.subf %partial, %term : f64
      linalg.yield %next : f64
    }
  return
}"""


def test_other_searches_and_a_difference():
    program = enzyme_mlir.compile(SEARCHES)
    assert "llvm.vector.reduce.fadd" in program.text("llvm")
    for n in SIZES[1:]:
        x = RNG.uniform(1, 1000, n)
        first, second = np.array(0, np.float32), np.array(0, np.float32)
        program["two_largest"](x.astype(np.float32), first, second)
        assert [second, first] == sorted(x.astype(np.float32))[-2:]
        numbers, position, found = x.astype(np.int16), np.array(-1), np.array(0, np.int16)
        program["first_above"](numbers, numbers.max() - 1, position, found)
        assert (position, found) == (numbers.argmax(), numbers.max())
        program["less_logarithms"](x, total := np.array(0.5))
        assert total == pytest.approx(0.5 - np.log(x).sum(), rel=1e-12)
