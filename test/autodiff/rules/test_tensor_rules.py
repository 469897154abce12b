"""Tensor ops at the edges that the samples of the rule table leave out."""

import numpy as np
import pytest
from asking import ask_batch, expanded, program, reverse, run

import enzyme_mlir

ROW = np.array([0.9, -1.1, 0.7])
MATRIX = np.array([[0.9, -1.1, 0.7], [0.5, 1.05, -0.8]])

CASES = {
    "rank 0": (
        """(%t: tensor<f64>) -> tensor<f64> {
          %x = tensor.extract %t[] : tensor<f64>
          %s = math.sin %x : f64
          %u = tensor.insert %s into %t[] : tensor<f64>
          %wide = tensor.expand_shape %u [] output_shape [1, 1] : tensor<f64> into tensor<1x1xf64>
          %back = tensor.collapse_shape %wide [] : tensor<1x1xf64> into tensor<f64>
          %v = tensor.from_elements %x : tensor<f64>
          %w = tensor.splat %s : tensor<f64>
          %y = math.fma %back, %v, %w : tensor<f64>
          return %y : tensor<f64>
        }""",
        np.array(0.8),
    ),
    "complex elements": (
        """(%t: tensor<3xcomplex<f64>>, %i: index) -> tensor<5xcomplex<f64>> {
          %z = tensor.extract %t[%i] : tensor<3xcomplex<f64>>
          %w = complex.mul %z, %z : complex<f64>
          %ends = tensor.extract_slice %t[0] [2] [2]
            : tensor<3xcomplex<f64>> to tensor<2xcomplex<f64>>
          %all = tensor.splat %w : tensor<5xcomplex<f64>>
          %y = tensor.insert_slice %ends into %all[%i] [2] [3]
            : tensor<2xcomplex<f64>> into tensor<5xcomplex<f64>>
          return %y : tensor<5xcomplex<f64>>
        }""",
        *(ROW + 1j * ROW[::-1], 1),
    ),
    "overlapping slices of dynamic size": (
        """(%t: tensor<?xf64>, %n: index) -> tensor<?xf64> {
          %a = tensor.extract_slice %t[0] [%n] [1] : tensor<?xf64> to tensor<?xf64>
          %b = tensor.extract_slice %t[1] [%n] [1] : tensor<?xf64> to tensor<?xf64>
          %p = arith.mulf %a, %b : tensor<?xf64>
          %y = tensor.insert_slice %p into %t[1] [%n] [1] : tensor<?xf64> into tensor<?xf64>
          return %y : tensor<?xf64>
        }""",
        *(ROW, 2),
    ),
    "padding that depends on the place": (
        """(%t: tensor<3xf64>, %x: f64) -> tensor<6xf64> {
          %y = tensor.pad %t low[2] high[1] {
          ^bb0(%i: index):
            %k = arith.index_cast %i : index to i64
            %w = arith.sitofp %k : i64 to f64
            %p = arith.mulf %w, %x : f64
            tensor.yield %p : f64
          } : tensor<3xf64> to tensor<6xf64>
          return %y : tensor<6xf64>
        }""",
        *(ROW, 0.8),
    ),
    "a running product in place": (
        """(%t: tensor<?xf64>, %n: index) -> tensor<?xf64> {
          %y = scf.for %i = %c1 to %n step %c1 iter_args(%u = %t) -> tensor<?xf64> {
            %j = arith.subi %i, %c1 : index
            %a = tensor.extract %u[%i] : tensor<?xf64>
            %b = tensor.extract %u[%j] : tensor<?xf64>
            %p = arith.mulf %a, %b : f64
            %v = tensor.insert %p into %u[%i] : tensor<?xf64>
            scf.yield %v : tensor<?xf64>
          }
          return %y : tensor<?xf64>
        }""",
        *(np.array([0.9, 0.0, 0.7, 1.2]), 4),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_derivatives_and_batch(name):
    text, *args = CASES[name]
    enzyme_mlir.check_derivatives(program(f"func.func @f{text}"), "f", *args, width=7)


def test_a_gather_adds_the_seeds_of_a_repeated_index():
    source = """
    func.func @f(%m: tensor<2x3xf64>, %at: tensor<3x1xindex>) -> tensor<3x2x1xf64> {
      %y = tensor.gather %m[%at] gather_dims([1])
        : (tensor<2x3xf64>, tensor<3x1xindex>) -> tensor<3x2x1xf64>
      return %y : tensor<3x2x1xf64>
    }"""
    at, seed = np.array([[2], [0], [2]]), np.arange(1.0, 7).reshape(3, 2, 1)
    y, gradient = reverse(source, "active const", "active")(MATRIX, at, seed)
    assert y[..., 0].tolist() == MATRIX.T[[2, 0, 2]].tolist()
    assert gradient.tolist() == [[3, 0, 6], [4, 0, 8]]


def test_a_scatter_takes_the_seeds_of_what_it_overwrites():
    source = """
    func.func @f(%new: tensor<2xf64>, %m: tensor<2x3xf64>, %at: tensor<2x2xi8>) -> tensor<2x3xf64> {
      %y = tensor.scatter %new into %m[%at] scatter_dims([0, 1]) unique
        : (tensor<2xf64>, tensor<2x3xf64>, tensor<2x2xi8>) -> tensor<2x3xf64>
      return %y : tensor<2x3xf64>
    }"""
    at, seed = np.array([[1, 2], [0, 1]], np.int8), np.arange(1.0, 7).reshape(2, 3)
    found = reverse(source, "active active const", "active")(np.array([8.0, 9]), 0 * seed, at, seed)
    assert [x.tolist() for x in found] == [[[0, 9, 0], [0, 0, 8]], [6, 2], [[1, 0, 3], [4, 5, 0]]]


@pytest.mark.parametrize("shared", [(), (0,)])
def test_each_element_of_a_batch_has_its_own_index(shared):
    source = program("""
    func.func @f(%t: tensor<3xf64>, %i: index) -> tensor<3xf64> {
      %a = tensor.extract %t[%i] : tensor<3xf64>
      %p = arith.mulf %a, %a : f64
      %y = tensor.insert %p into %t[%i] : tensor<3xf64>
      return %y : tensor<3xf64>
    }""")
    source, at = ask_batch(source, [4], shared), np.array([2, 0, 1, 2])
    rows = np.outer(np.ones(4) if shared else np.arange(1, 5), ROW)
    got = run(source)(ROW if shared else rows, at)
    np.testing.assert_allclose(got, np.where(np.arange(3) == at[:, None], rows**2, rows))
    assert "lane_by_lane" not in expanded(source)


def test_a_dimension_splits_into_two_of_dynamic_size():
    source = """
    func.func @f(%v: tensor<?xf64>, %sizes: tensor<2xindex>) -> tensor<?x?xf64> {
      %y = tensor.reshape %v(%sizes) : (tensor<?xf64>, tensor<2xindex>) -> tensor<?x?xf64>
      return %y : tensor<?x?xf64>
    }"""
    y, gradient = reverse(source, "active const", "active")(
        MATRIX.ravel(), np.array([2, 3]), -MATRIX
    )
    assert (y.tolist(), gradient.tolist()) == (MATRIX.tolist(), (-MATRIX).ravel().tolist())
