"""Operators check indices as the program of their function does."""

import numpy as np
import pytest

import enzyme_mlir

SOURCE = """
func.func @f(%x: tensor<?xf64>, %i: index) -> f64 {
  %a = tensor.extract %x[%i] : tensor<?xf64>
  %y = arith.mulf %a, %a : f64
  return %y : f64
}"""
X = np.array([1.0, 3.0])


@pytest.mark.parametrize(
    "call",
    [
        lambda f, i: enzyme_mlir.gradient(f)(X, i),
        lambda f, i: enzyme_mlir.hessian(f, sparsity=np.eye(2))(X, i),
        lambda f, i: enzyme_mlir.pullback(f).at(X, i),
        lambda f, i: enzyme_mlir.check_derivatives(SOURCE, "f", X, i),
    ],
)
def test_an_index_out_of_range_is_an_error_at_the_access(call):
    with pytest.raises(enzyme_mlir.Error) as caught:
        call(enzyme_mlir.compile(SOURCE, check_bounds=True)["f"], 2)
    assert caught.value.position.line == 3


def test_an_operator_of_an_unchecked_function_has_no_checks():
    programs = [enzyme_mlir.compile(SOURCE, check_bounds=x) for x in (False, True)]
    without, checked = (enzyme_mlir.gradient(x["f"]).text().count("cf.assert") for x in programs)
    assert without < checked


def test_a_written_buffer_may_not_overlap_itself():
    f = enzyme_mlir.compile("""
    func.func @f(%y: memref<2xf64, strided<[?]>>, %x: f64) {
      linalg.fill ins(%x : f64) outs(%y : memref<2xf64, strided<[?]>>)
      return
    }""")["f"]
    with pytest.raises(enzyme_mlir.Error, match="overlaps itself"):
        enzyme_mlir.derivative(f)(np.lib.stride_tricks.as_strided(X, strides=[0]), 1.0)
