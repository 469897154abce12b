"""Vectors whose rows are picked at run time."""

from cuda_support import Emulated, caller, random, request

SOURCE = """
!matrix = vector<3x2xf64>
func.func private @f(%x: memref<3x2xf64>, %i: index, %j: index) -> f64 {
  %c0 = arith.constant 0 : index
  %zero = arith.constant 0.0 : f64
  %v = vector.transfer_read %x[%c0, %c0], %zero {in_bounds = [true, true]}
      : memref<3x2xf64>, !matrix
  %row = vector.extract %v[%j] : vector<2xf64> from !matrix
  %squares = arith.mulf %row, %row : vector<2xf64>
  %changed = vector.insert %squares, %v[%i] : vector<2xf64> into !matrix
  %y = vector.extract %changed[2, %j] : f64 from !matrix
  return %y : f64
}"""


def test_rows_at_run_time_positions():
    operands = ["memref<3x2xf64>", "memref<4x3x2xf64>", "index", "index", "tensor<4xf64>"]
    gradient = request("autodiff", "f", "dup const const", "activenoneed", 4)
    program = Emulated(SOURCE + caller("main", gradient, operands))
    for i, j in (2, 1), (0, 1), (2, 0):
        program.agrees(random(3, 2), random(4, 3, 2), i, j, random(4))
