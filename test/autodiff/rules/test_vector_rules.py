"""Ties, zeros and masks in the `vector` dialect. Each op has a sample in `rules/rule_samples`."""

import numpy as np
import pytest

import enzyme_mlir
from enzyme_mlir import check_derivatives

ACTIVE = "[#enzyme<activity enzyme_active>]"
MATRIX = np.array([[0.9, -1.1, 0.7], [0.5, 1.05, -0.8]])


def gradient(lines, type_):
    """Compile the gradient of `lines`, which compute the scalar `%y` from `%a`."""
    text = f"""
    func.func private @f(%a: {type_}) -> f64 {{
      {lines}
      return %y : f64
    }}
    func.func @gradient(%a: {type_}) -> {type_} {{
      %one = arith.constant 1.0 : f64
      %y, %da = enzyme.autodiff @f(%a, %one) {{activity = {ACTIVE}, ret_activity = {ACTIVE}}}
          : ({type_}, f64) -> (f64, {type_})
      return %da : {type_}
    }}"""
    function = enzyme_mlir.compile(text)["gradient"]
    return lambda values: function(np.array(values, float)).tolist()


def reduction(kind):
    return gradient(f"%y = vector.reduction <{kind}>, %a : vector<3xf64> into f64", "vector<3xf64>")


def test_a_product_with_zeros():
    product = reduction("mul")
    assert product([2, 0, 5]) == [0, 10, 0]
    assert product([0, 0, 5]) == [0, 0, 0]


@pytest.mark.parametrize("kind", ["maximumf", "maxnumf", "minimumf", "minnumf"])
def test_a_tie_goes_to_the_first_element(kind):
    assert reduction(kind)([1 if "max" in kind else 5, 3, 3]) == [0, 1, 0]


def test_a_tie_goes_to_the_first_element_of_each_row():
    lines = """%low = arith.constant dense<-9.0> : vector<2xf64>
      %r = vector.multi_reduction <maximumf>, %a, %low [1] : vector<2x3xf64> to vector<2xf64>
      %y = vector.reduction <add>, %r : vector<2xf64> into f64"""
    assert gradient(lines, "vector<2x3xf64>")([[1, 4, 4], [2, 2, 2]]) == [[0, 1, 0], [1, 0, 0]]


def test_a_masked_nan_reaches_no_derivative():
    lines = """%k = arith.constant dense<[true, false, true]> : vector<3xi1>
      %y = vector.mask %k { vector.reduction <mul>, %a : vector<3xf64> into f64 }
          : vector<3xi1> -> f64"""
    assert gradient(lines, "vector<3xf64>")([2, np.nan, 5]) == [5, 0, 2]


def test_scans_have_the_values_of_a_cumulative_sum():
    text = """
    func.func @f(%a: vector<2x3xf64>, %s: vector<2xf64>)
        -> (vector<2x3xf64>, vector<2xf64>, vector<2x3xf64>) {
      %i, %last = vector.scan <add>, %a, %s {inclusive = true, reduction_dim = 1}
          : vector<2x3xf64>, vector<2xf64>
      %e, %unused = vector.scan <add>, %a, %s {inclusive = false, reduction_dim = 1}
          : vector<2x3xf64>, vector<2xf64>
      return %i, %last, %e : vector<2x3xf64>, vector<2xf64>, vector<2x3xf64>
    }"""
    inclusive, last, exclusive = enzyme_mlir.compile(text)["f"](MATRIX, np.array([10.0, 20.0]))
    np.testing.assert_allclose(inclusive, MATRIX.cumsum(1))
    np.testing.assert_allclose(last, MATRIX.sum(1))
    np.testing.assert_allclose(exclusive, MATRIX.cumsum(1) - MATRIX + [[10], [20]])


def test_a_loop_with_a_masked_tail():
    text = """
    func.func @f(%m: memref<?xf64>) -> f64 {
      %c0 = arith.constant 0 : index
      %c4 = arith.constant 4 : index
      %pad = arith.constant 1.0 : f64
      %start = arith.constant dense<1.0> : vector<4xf64>
      %n = memref.dim %m, %c0 : memref<?xf64>
      %all = scf.for %i = %c0 to %n step %c4 iter_args(%so_far = %start) -> vector<4xf64> {
        %left = arith.subi %n, %i : index
        %k = vector.create_mask %left : vector<4xi1>
        %v = vector.mask %k { vector.transfer_read %m[%i], %pad : memref<?xf64>, vector<4xf64> }
            : vector<4xi1> -> vector<4xf64>
        %next = arith.mulf %so_far, %v : vector<4xf64>
        vector.maskedstore %m[%i], %k, %next : memref<?xf64>, vector<4xi1>, vector<4xf64>
        scf.yield %next : vector<4xf64>
      }
      %y = vector.reduction <add>, %all : vector<4xf64> into f64
      return %y : f64
    }"""
    check_derivatives(text, "f", MATRIX.ravel())


def test_a_transposed_mask_and_a_broadcast_axis():
    text = """
    func.func @f(%m: memref<2x3xf64>, %pad: f64, %i: index) -> (vector<3x2xf64>, vector<2x4xf64>) {
      %c0 = arith.constant 0 : index
      %k = arith.constant dense<[[true, false, true], [true, true, false]]> : vector<2x3xi1>
      %a = vector.transfer_read %m[%c0, %c0], %pad, %k
          {permutation_map = affine_map<(i, j) -> (j, i)>} : memref<2x3xf64>, vector<3x2xf64>
      %b = vector.transfer_read %m[%i, %i], %pad
          {in_bounds = [false, true], permutation_map = affine_map<(i, j) -> (i, 0)>}
          : memref<2x3xf64>, vector<2x4xf64>
      return %a, %b : vector<3x2xf64>, vector<2x4xf64>
    }"""
    check_derivatives(text, "f", MATRIX, 0.3, 1, width=5)


def test_a_buffer_of_vectors():
    text = """
    func.func @f(%m: memref<2xvector<3xf64>>, %i: index) -> vector<3xf64> {
      %v = vector.load %m[%i] : memref<2xvector<3xf64>>, vector<3xf64>
      %y = math.exp %v : vector<3xf64>
      vector.store %y, %m[%i] : memref<2xvector<3xf64>>, vector<3xf64>
      return %y : vector<3xf64>
    }"""
    check_derivatives(text, "f", MATRIX, 1, width=5)
