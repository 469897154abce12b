"""A slice with dynamic sizes keeps its elements where it crosses the boundary of a function."""

import numpy as np

import enzyme_mlir

SOURCE = """
!matrix = tensor<?x?xf64>
func.func @negated(%x: !matrix) -> !matrix attributes {no_inline} {
  %y = linalg.negf ins(%x : !matrix) outs(%x : !matrix) -> !matrix
  return %y : !matrix
}
func.func @f(%x: !matrix, %n: index) -> (!matrix, !matrix) {
  %squares = arith.mulf %x, %x : !matrix
  %corner = tensor.extract_slice %squares[0, 0] [%n, %n] [1, 1] : !matrix to !matrix
  %cubes = arith.mulf %squares, %x : !matrix
  %other = tensor.extract_slice %cubes[0, 0] [%n, %n] [1, 1] : !matrix to !matrix
  %negated = call @negated(%other) : (!matrix) -> !matrix
  %whole = tensor.insert_slice %negated into %cubes[0, 0] [%n, %n] [1, 1] : !matrix into !matrix
  return %corner, %whole : !matrix, !matrix
}"""


def test_a_corner_is_returned_and_passed():
    x = np.arange(12.0).reshape(3, 4)
    corner, whole = enzyme_mlir.compile(SOURCE)["f"](x, 2)
    wanted = x**3
    wanted[:2, :2] *= -1
    np.testing.assert_array_equal(corner, x[:2, :2] ** 2)
    np.testing.assert_array_equal(whole, wanted)
