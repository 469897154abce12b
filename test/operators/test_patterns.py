"""An entry that a sparsity pattern lacks is found on the call where it is not zero."""

from functools import cache

import numpy as np
import pytest
from llvm_effort import unoptimised
from scipy import sparse

import enzyme_mlir

N = 60
SOURCE = """
!v = tensor<?xT>
// y[i] = x[i]^2 x[i - 1], around the end, and y[row] gains a x[column]^2.
func.func @chain(%x: !v, %a: T, %row: index, %column: index) -> !v attributes {no_inline} {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %n = tensor.dim %x, %c0 : !v
  %y = scf.for %i = %c0 to %n step %c1 iter_args(%t = %x) -> !v {
    %is_first = arith.cmpi eq, %i, %c0 : index
    %place = arith.select %is_first, %n, %i : index
    %h = arith.subi %place, %c1 : index
    %here = tensor.extract %x[%i] : !v
    %before = tensor.extract %x[%h] : !v
    %square = arith.mulf %here, %here : T
    %product = arith.mulf %square, %before : T
    %next = tensor.insert %product into %t[%i] : !v
    scf.yield %next : !v
  }
  %far = tensor.extract %x[%column] : !v
  %old = tensor.extract %y[%row] : !v
  %scaled = arith.mulf %a, %far : T
  %new = math.fma %scaled, %far, %old : T
  %z = tensor.insert %new into %y[%row] : !v
  return %z : !v
}
// (x + s) - s, where s is the sum of x, and x^3 - x. Both round badly.
func.func @noisy(%x: !v, %k: T) -> !v {
  %c0 = arith.constant 0 : index
  %zero = arith.constant dense<0.0> : tensor<T>
  %n = tensor.dim %x, %c0 : !v
  %dot = linalg.dot ins(%x, %x : !v, !v) outs(%zero : tensor<T>) -> tensor<T>
  %sum = tensor.extract %dot[] : tensor<T>
  %s = arith.mulf %sum, %k : T
  %all = tensor.splat %s[%n] : !v
  %square = arith.mulf %x, %x : !v
  %cube = arith.mulf %square, %x : !v
  %up = arith.addf %cube, %all : !v
  %down = arith.subf %up, %all : !v
  %y = arith.subf %down, %x : !v
  return %y : !v
}"""
PATTERN = np.eye(N) + np.roll(np.eye(N), -1, axis=1)
X = np.random.default_rng(0).uniform(1, 2, N)
CHOICES = [("f32", "forward", None), ("f64", "reverse", 2)]


@pytest.fixture(autouse=True)
def quickly():
    with unoptimised():
        yield


@cache
def program(dtype):
    return enzyme_mlir.compile(SOURCE.replace("T", dtype))


@cache
def jacobian(dtype, mode, width):
    prepared = enzyme_mlir.jacobian(
        program(dtype)["chain"], sparsity=PATTERN, mode=mode, width=width
    )
    return lambda x, *rest: prepared(x.astype(dtype.replace("f", "float")), *rest)


@pytest.mark.parametrize(("dtype", "mode", "width"), CHOICES)
@pytest.mark.parametrize("neighbour", [1.5, 1e10, np.inf, np.nan])
def test_a_small_entry_is_found_in_any_column_whatever_other_rows_hold(
    dtype, mode, width, neighbour
):
    f, x = jacobian(dtype, mode, width), X.copy()
    x[40], small = neighbour, 1e-12 if dtype == "f64" else 1e-3
    for column in range(10, 16):
        found = f(x, 0.0, 3, column)
        np.testing.assert_allclose(found.diagonal()[:39], (2 * x * np.roll(x, 1))[:39], rtol=1e-6)
        line = "row 3" if mode == "forward" else f"column {column}"
        with pytest.raises(enzyme_mlir.Error, match=f"sparsity lacks a nonzero entry in {line}$"):
            f(x, small, 3, column)


@pytest.mark.parametrize(("dtype", "mode", "width"), CHOICES)
def test_an_infinite_entry_is_found_and_nans_alone_are_no_error(dtype, mode, width):
    f = jacobian(dtype, mode, width)
    with pytest.raises(enzyme_mlir.Error, match="sparsity lacks"):
        f(X, np.inf, 3, 10)
    assert np.isnan(f(np.full(N, np.nan), 1.0, 3, 3).data).all()


def test_among_few_columns_any_entry_is_found():
    pattern = np.eye(6) + np.roll(np.eye(6), -1, axis=1)
    f = enzyme_mlir.jacobian(program("f64")["chain"], sparsity=pattern)
    for column in range(2, 6):
        with pytest.raises(enzyme_mlir.Error, match="sparsity lacks"):
            f(X[:6], 1e-300, 1, column)


def test_rounding_raises_no_alarm():
    f = enzyme_mlir.jacobian(program("f64")["noisy"], sparsity=sparse.eye_array(N))
    for x in (X, np.full(N, 3**-0.5), 1e-160 * X):
        for k in (0.0, 1e3):
            np.testing.assert_allclose(f(x, k).diagonal(), 3 * x**2 - 1, atol=1e-9)
