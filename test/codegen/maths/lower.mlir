// RUN: enzyme-opt %s --enzyme-lower-complex | FileCheck %s --check-prefix=COMPLEX
// RUN: enzyme-opt %s --enzyme-lower-math | FileCheck %s --check-prefix=MATH
// RUN: enzyme-opt %s --enzyme-call-math-functions | FileCheck %s --check-prefix=CALL

// MATH: module attributes {enzyme.halves = "f16"}

// The operands are scaled first.
// COMPLEX-LABEL: @quotient(
// COMPLEX: math.absf
// COMPLEX: arith.select
// COMPLEX-NOT: complex.div
func.func @quotient(%x: complex<f64>, %y: complex<f64>) -> complex<f64> {
  %z = complex.div %x, %y : complex<f64>
  return %z : complex<f64>
}

// MATH-LABEL: @half(
// MATH: math.exp {{.*}} : f32
// MATH: arith.truncf {{.*}} to f16
func.func @half(%x: f16) -> f16 {
  %y = math.exp %x : f16
  return %y : f16
}

// CALL-LABEL: @functions(
// CALL: call @enzyme.exp.8xf64(
// CALL: call @erff(
// CALL: math.exp {{.*}} : f32
func.func @functions(%v: vector<8xf64>, %x: f32) -> (vector<8xf64>, f32) {
  %w = math.exp %v : vector<8xf64>
  %y = math.erf %x : f32
  %z = math.exp %y : f32
  return %w, %z : vector<8xf64>, f32
}
