// RUN: enzyme-opt %s --enzyme-lower-to-stock | FileCheck %s --implicit-check-not='"enzyme.'

// CHECK-LABEL: func.func @main(
// CHECK: memref.store %arg0
// CHECK: %[[POPPED:.*]] = memref.load {{.*}} : memref<?xf64>
// CHECK: tensor.splat %[[POPPED]]
func.func @main(%x: f64) -> tensor<2xf64> {
  %stack = "enzyme.init"() : () -> !enzyme.Cache<f64>
  "enzyme.push"(%stack, %x) : (!enzyme.Cache<f64>, f64) -> ()
  %y = "enzyme.pop"(%stack) : (!enzyme.Cache<f64>) -> f64
  %lanes = "enzyme.broadcast"(%y) {shape = array<i64: 2>} : (f64) -> tensor<2xf64>
  return %lanes : tensor<2xf64>
}
