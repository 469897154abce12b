"""Offsets that run past a row of memory, and positions in a vector that only the run knows."""

import numpy as np
from llvm_effort import unoptimised

import enzyme_mlir

GRID = np.linspace(0.5, 1.6, 12).reshape(2, 2, 3)
MASK = "%mask = arith.constant dense<[true, false, true, true]> : vector<4xi1>"

INDEXED = f"""
!grid = tensor<?x2x?xf64>
func.func @f(%whole: tensor<2x2x4xf64>, %i: index, %n: index) -> !grid {{
  {MASK}
  %c0 = arith.constant 0 : index
  %c2 = arith.constant 2 : index
  %x = tensor.extract_slice %whole[0, 0, 0] [%c2, 2, %n] [1, 1, 1] : tensor<2x2x4xf64> to !grid
  %from = arith.constant dense<[-5, 99, 1, 4]> : vector<4xi32>
  %to = arith.constant dense<[11, 99, 4, 0]> : vector<4xindex>
  %zeros = arith.constant dense<0.0> : vector<4xf64>
  %v = vector.gather %x[%i, %c0, %c0] [%from], %mask, %zeros
      : !grid, vector<4xi32>, vector<4xi1>, vector<4xf64> into vector<4xf64>
  %squares = arith.mulf %v, %v : vector<4xf64>
  %y = vector.scatter %x[%c0, %c0, %c0] [%to], %mask, %squares
      : !grid, vector<4xindex>, vector<4xi1>, vector<4xf64> -> !grid
  return %y : !grid
}}"""

CONTIGUOUS = f"""
!grid = memref<3x3xf64>
func.func @f(%x: !grid, %y: !grid, %j: index) {{
  {MASK}
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %a = vector.load %x[%c0, %j] : !grid, vector<2xf64>
  %aa = arith.mulf %a, %a : vector<2xf64>
  vector.store %aa, %y[%c0, %j] : !grid, vector<2xf64>
  %ones = arith.constant dense<1.0> : vector<4xf64>
  %b = vector.expandload %x[%c1, %j], %mask, %ones
      : !grid, vector<4xi1>, vector<4xf64> into vector<4xf64>
  %bb = arith.mulf %b, %b : vector<4xf64>
  vector.maskedstore %y[%c1, %j], %mask, %bb : !grid, vector<4xi1>, vector<4xf64>
  return
}}"""

POSITIONS = """
!cube = vector<2x2x3xf64>
func.func @f(%x: tensor<2x2x3xf64>, %i: index, %j: index, %k: index) -> tensor<2x2x3xf64> {
  %c0 = arith.constant 0 : index
  %zero = arith.constant 0.0 : f64
  %v = vector.transfer_read %x[%c0, %c0, %c0], %zero : tensor<2x2x3xf64>, !cube
  %element = vector.extract %v[%i, %j, %k] : f64 from !cube
  %plane = vector.extract %v[%i] : vector<2x3xf64> from !cube
  %row = vector.extract %v[1, %j] : vector<3xf64> from !cube
  %squares = arith.mulf %plane, %plane : vector<2x3xf64>
  %a = vector.insert %squares, %v[%j] : vector<2x3xf64> into !cube
  %b = vector.insert %row, %a[%i, 0] : vector<3xf64> into !cube
  %c = vector.insert %element, %b[%j, %i, %k] : f64 into !cube
  %y = vector.transfer_write %c, %x[%c0, %c0, %c0] : !cube, tensor<2x2x3xf64>
  return %y : tensor<2x2x3xf64>
}"""


def moved(x, i, j, k):
    """Return what `POSITIONS` computes."""
    y = x.copy()
    y[j] = x[i] ** 2
    y[i, 0] = x[1, j]
    y[j, i, k] = x[i, j, k]
    return y


def test_gather_and_scatter_count_in_row_major_order():
    whole, wanted = np.pad(GRID, [(0, 0), (0, 0), (0, 1)]), GRID.copy()
    wanted.flat[[11, 4, 0]] = GRID.flat[[1, 7, 10]] ** 2
    with unoptimised():
        np.testing.assert_allclose(enzyme_mlir.compile(INDEXED)["f"](whole, 1, 3), wanted)
        enzyme_mlir.check_derivatives(INDEXED, "f", whole, 1, 3)


def test_loads_and_stores_go_on_in_the_next_row_of_a_shadow_with_any_strides():
    x = GRID.ravel()[:9].reshape(3, 3)
    with unoptimised():
        f = enzyme_mlir.compile(CONTIGUOUS + REQUEST)["forward"]
        for j in (0, 2):
            dx, dy = np.ones((2, 3, 3), order="F"), np.zeros((2, 3, 3), order="F")
            f(x, dx, np.zeros((3, 3)), dy, j)
            wanted = np.zeros(9)
            wanted[j + np.array([0, 1, 3, 5, 6])] = 2 * x.flat[j + np.array([0, 1, 3, 4, 5])]
            np.testing.assert_allclose(dy, [wanted.reshape(3, 3)] * 2)


REQUEST = """
!lanes = memref<2x3x3xf64, strided<[?, ?, ?], offset: ?>>
func.func @forward(%x: !grid, %dx: !lanes, %y: !grid, %dy: !lanes, %j: index) {
  enzyme.fwddiff @f(%x, %dx, %y, %dy, %j) {width = 2, ret_activity = [], activity = [
      #enzyme<activity enzyme_dup>, #enzyme<activity enzyme_dup>, #enzyme<activity enzyme_const>]}
      : (!grid, !lanes, !grid, !lanes, index) -> ()
  return
}"""


def test_positions_in_every_dimension():
    with unoptimised():
        f = enzyme_mlir.compile(POSITIONS)["f"]
        for position in np.ndindex(2, 2, 3):
            np.testing.assert_allclose(f(GRID, *position), moved(GRID, *position))
        enzyme_mlir.check_derivatives(POSITIONS, "f", GRID, 1, 0, 2)
