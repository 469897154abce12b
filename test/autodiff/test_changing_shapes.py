"""A tensor that a loop carries or a branch chooses need not keep one shape."""

import numpy as np
import pytest
from llvm_effort import unoptimised

import enzyme_mlir

SOURCE = """!t = tensor<?xf64>
func.func @differences(%x: tensor<4xf64>, %n: index) -> !t {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %first = tensor.cast %x : tensor<4xf64> to !t
  %last = scf.for %i = %c0 to %n step %c1 iter_args(%t = %first) -> !t {
    %size = tensor.dim %t, %c0 : !t
    %less = arith.subi %size, %c1 : index
    %left = tensor.extract_slice %t[0] [%less] [1] : !t to !t
    %right = tensor.extract_slice %t[1] [%less] [1] : !t to !t
    %next = arith.subf %right, %left : !t
    scf.yield %next : !t
  }
  return %last : !t
}
func.func @choose(%x: !t, %y: !t, %is_first: i1) -> !t {
  %chosen = arith.select %is_first, %x, %y : !t
  return %chosen : !t
}
func.func @scale(%x: !t, %w: !t, %n: index) -> !t {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %last = scf.for %i = %c0 to %n step %c1 iter_args(%t = %x) -> !t {
    %factor = arith.mulf %x, %w : !t
    %next = arith.mulf %t, %factor : !t
    scf.yield %next : !t
  }
  return %last : !t
}"""


@pytest.fixture(scope="module")
def program():
    with unoptimised():
        yield enzyme_mlir.compile(SOURCE)


def test_a_carry_that_starts_static_may_shrink(program):
    f, x = program["differences"], np.array([1.0, 4.0, 2.0, 9.0])
    pullback = enzyme_mlir.pullback(f)
    for n in range(4):
        np.testing.assert_array_equal(f(x, n), np.diff(x, n))
        np.testing.assert_array_equal(pullback(x, n, x[n:]), np.diff(np.eye(4), n) @ x[n:])


def test_each_side_of_a_choice_gets_a_gradient_of_its_own_shape(program):
    pullback, x, y = enzyme_mlir.pullback(program["choose"], wrt=(0, 1)), [1, 2], [3, 4, 5]
    assert [g.tolist() for g in pullback(x, y, True, x)] == [x, [0, 0, 0]]
    assert [g.tolist() for g in pullback(x, y, False, y)] == [[0, 0], y]


def test_shapes_need_not_agree_in_a_loop_that_does_not_run(program):
    pullback, x = enzyme_mlir.pullback(program["scale"], wrt=(0, 1)), [1, 2, 3]
    assert [g.tolist() for g in pullback(x, [5], 0, x)] == [x, [0]]
    with pytest.raises(enzyme_mlir.Error, match="differ in shape"):
        pullback(x, [5], 1, x)
