"""Functions of other types and kinds than f64 arrays: differentiated, or refused."""

import re

import numpy as np
import pytest

import enzyme_mlir

PROGRAM = """
func.func @mixed(%x: tensor<2xf32>) -> tensor<2xf64> {
  %xx = arith.mulf %x, %x : tensor<2xf32>
  %y = arith.extf %xx : tensor<2xf32> to tensor<2xf64>
  return %y : tensor<2xf64>
}
func.func @modulus(%z: complex<f64>) -> f64 {
  %y = complex.abs %z : complex<f64>
  return %y : f64
}
func.func @roots(%x: tensor<2xf64>) -> tensor<2xf64> {
  %y = math.sqrt %x : tensor<2xf64>
  return %y : tensor<2xf64>
}
llvm.func @scaled(%x: f64, %k: !llvm.ptr) -> f64 {
  %a = llvm.load %k : !llvm.ptr -> f64
  %y = llvm.fmul %x, %a : f64
  llvm.return %y : f64
}
func.func @"two buffers"(%y: memref<f64>, %scratch: memref<f64>, %x: f64) {
  %xx = arith.mulf %x, %x : f64
  memref.store %xx, %scratch[] : memref<f64>
  %a = memref.load %scratch[] : memref<f64>
  %b = arith.mulf %a, %x : f64
  memref.store %b, %y[] : memref<f64>
  return
}
func.func @checked(%x: f64, %is_allowed: i1) -> f64 {
  cf.assert %is_allowed, "not allowed"
  return %x : f64
}
memref.global "private" @k : memref<f64> = dense<2.0>
func.func @stateful(%x: f64) -> f64 {
  %k = memref.get_global @k : memref<f64>
  %a = memref.load %k[] : memref<f64>
  %y = arith.mulf %x, %a : f64
  return %y : f64
}
func.func @vectors(%x: f64, %v: vector<2xf64>) -> f64 {
  return %x : f64
}
func.func @writes_pointer(%x: f64, %p: !llvm.ptr) -> f64 {
  llvm.store %x, %p : f64, !llvm.ptr
  return %x : f64
}
func.func @gaps(%x: memref<2xf64, strided<[2]>>) -> f64 {
  %y = affine.load %x[0] : memref<2xf64, strided<[2]>>
  return %y : f64
}
"""


@pytest.fixture(scope="module")
def program():
    return enzyme_mlir.compile(PROGRAM)


def test_a_matrix_has_the_wider_type(program):
    found = enzyme_mlir.jacobian(program["mixed"], mode="reverse")([1, 3])
    assert found.dtype == np.float64 and found.tolist() == [[2, 0], [0, 6]]


def test_complex_gradient(program):
    assert enzyme_mlir.gradient(program["modulus"])(3 + 4j) == pytest.approx(0.6 + 0.8j)


def test_strong_zero_keeps_an_infinity_in_its_column(program):
    found = enzyme_mlir.jacobian(program["roots"], strong_zero=True)([0, 4])
    assert found.tolist() == [[np.inf, 0], [0, 0.25]]


def test_llvm_function_with_a_constant_pointer(program):
    assert enzyme_mlir.gradient(program["scaled"])(2.0, np.array([5.0])) == 5


@pytest.mark.parametrize(("options", "expected"), [({"caches": 1}, 12), ({"outputs": 1}, 4)])
def test_choosing_among_written_buffers(program, options, expected):
    derivative = enzyme_mlir.derivative(program["two buffers"], wrt=2, **options)
    assert derivative(np.zeros(()), np.zeros(()), 2.0) == expected


def test_a_library_call_does_not_make_an_input_an_output():
    f = enzyme_mlir.compile("""
    func.func private @sinh(f64) -> f64
    func.func @f(%y: memref<f64>, %x: memref<f64>) {
      %a = memref.load %x[] : memref<f64>
      %b = call @sinh(%a) : (f64) -> f64
      memref.store %b, %y[] : memref<f64>
      return
    }""")["f"]
    assert enzyme_mlir.derivative(f)(0.0, 2.0) == pytest.approx(np.cosh(2))


def test_a_failed_assertion_has_its_place(program):
    with pytest.raises(enzyme_mlir.Error, match=r"<string>:29:3: error: not allowed"):
        enzyme_mlir.gradient(program["checked"])(1.0, False)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("modulus", "argument 0 (complex<f64>) is complex"),
        ("two buffers", "it writes argument 0 and argument 1: say which are outputs="),
        ("stateful", "cannot share the variable @k with its program"),
        ("vectors", "argument 1 (vector<2xf64>) holds vectors"),
        ("writes_pointer", "argument 1 (!llvm.ptr) is written"),
        ("gaps", "must have a layout that a C-contiguous array fits"),
    ],
)
def test_refusals(program, name, message):
    with pytest.raises(enzyme_mlir.Error, match=re.escape(message)):
        enzyme_mlir.jacobian(program[name])


def test_a_jacobian_from_one_half_to_the_other():
    source = """func.func @f(%x: tensor<2xf16>) -> tensor<2xbf16> {
      %wide = arith.extf %x : tensor<2xf16> to tensor<2xf32>
      %square = arith.mulf %wide, %wide : tensor<2xf32>
      %y = arith.truncf %square : tensor<2xf32> to tensor<2xbf16>
      return %y : tensor<2xbf16>
    }"""
    jacobian = enzyme_mlir.jacobian(enzyme_mlir.compile(source)["f"], mode="reverse")
    assert jacobian(np.array([1, 3], np.float16)).astype(float).tolist() == [[2, 0], [0, 6]]
