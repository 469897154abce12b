// RUN: enzyme-opt %s --enzyme-simplify-math | FileCheck %s

// CHECK-LABEL: func.func @scalars
// CHECK-NEXT: %[[ZERO:.*]] = arith.constant
// CHECK-NEXT: %[[NEGATED:.*]] = arith.negf %arg0
// CHECK-NEXT: %[[MAY_BE_NAN:.*]] = arith.mulf %arg0, %[[ZERO]]
// CHECK-NEXT: %[[INFINITE:.*]] = arith.divf %arg0, %[[ZERO]]
// CHECK-NEXT: return %[[NEGATED]], %[[MAY_BE_NAN]], %[[ZERO]], %[[INFINITE]]
func.func @scalars(%x: f64) -> (f64, f64, f64, f64) {
  %zero = arith.constant 0.0 : f64
  %a = arith.addf %zero, %x : f64
  %b = arith.subf %a, %zero : f64
  %c = arith.subf %zero, %b : f64
  %d = arith.mulf %x, %zero : f64
  %e = arith.mulf %x, %zero fastmath<fast> : f64
  %f = arith.divf %e, %x fastmath<nnan> : f64
  %g = arith.divf %x, %zero fastmath<nnan> : f64
  return %c, %d, %f, %g : f64, f64, f64, f64
}

// CHECK-LABEL: func.func @others
// CHECK: %[[SUM:.*]] = complex.add
// CHECK-NEXT: return %arg0, %[[SUM]]
func.func @others(%t: tensor<2xf64>, %z: complex<f64>) -> (tensor<2xf64>, complex<f64>) {
  %zero = arith.constant 0.0 : f64
  %dense = arith.constant dense<0.0> : tensor<2xf64>
  %lanes = "enzyme.broadcast"(%zero) {shape = array<i64: 2>} : (f64) -> tensor<2xf64>
  %origin = complex.constant [0.0, 0.0] : complex<f64>
  %i = complex.constant [0.0, 1.0] : complex<f64>
  %a = arith.addf %t, %dense : tensor<2xf64>
  %b = arith.addf %lanes, %a : tensor<2xf64>
  %c = complex.sub %z, %origin : complex<f64>
  %d = complex.add %c, %i : complex<f64>
  return %b, %d : tensor<2xf64>, complex<f64>
}
