// RUN: enzyme-opt %s --enzyme-simplify | FileCheck %s

// CHECK-LABEL: func.func @equal_ops(
// CHECK-NEXT: %[[LANES:.*]] = "enzyme.broadcast"
// CHECK-NEXT: return %[[LANES]], %[[LANES]]
func.func @equal_ops(%x: f64) -> (tensor<2xf64>, tensor<2xf64>) {
  %a = "enzyme.broadcast"(%x) {shape = array<i64: 2>} : (f64) -> tensor<2xf64>
  %b = "enzyme.broadcast"(%x) {shape = array<i64: 2>} : (f64) -> tensor<2xf64>
  return %a, %b : tensor<2xf64>, tensor<2xf64>
}

// Neither loop's result is used, but the second has an effect.
// CHECK-LABEL: func.func @unused_loops(
// CHECK-NOT: enzyme.ignore_derivatives
// CHECK: scf.for
// CHECK-NEXT: "enzyme.set"
// CHECK-NOT: scf.for
func.func @unused_loops(%x: f64, %n: index, %slot: !enzyme.Gradient<f64>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %a = scf.for %i = %c0 to %n step %c1 iter_args(%y = %x) -> f64 {
    %z = "enzyme.ignore_derivatives"(%y) : (f64) -> f64
    scf.yield %z : f64
  }
  %b = scf.for %i = %c0 to %n step %c1 iter_args(%y = %x) -> f64 {
    "enzyme.set"(%slot, %y) : (!enzyme.Gradient<f64>, f64) -> ()
    %z = math.sin %y : f64
    scf.yield %z : f64
  }
  return
}
