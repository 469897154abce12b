// RUN: enzyme-opt %s --enzyme-elementwise-to-linalg | FileCheck %s

// CHECK-LABEL: @scaled(
// CHECK-NOT: tensor.splat
// CHECK: %[[SPLAT:.*]] = linalg.generic
// CHECK: linalg.yield %arg1
// CHECK: linalg.generic {{.*}} ins(%[[SPLAT]], %arg0 :
// CHECK: arith.mulf {{.*}} : f64
func.func @scaled(%x: tensor<?xf64>, %a: f64, %n: index) -> tensor<?xf64> {
  %t = tensor.splat %a[%n] : tensor<?xf64>
  %r = arith.mulf %t, %x : tensor<?xf64>
  return %r : tensor<?xf64>
}

// CHECK-LABEL: @large_constant(
// CHECK-NOT: dense<
// CHECK: linalg.generic
func.func @large_constant() -> tensor<1000xf32> {
  %c = arith.constant dense<2.0> : tensor<1000xf32>
  return %c : tensor<1000xf32>
}

// The two sides may differ in length.
// CHECK-LABEL: @choice(
// CHECK: scf.if %arg0
// CHECK-NOT: linalg.generic
func.func @choice(%c: i1, %x: tensor<?xf64>, %y: tensor<?xf64>) -> tensor<?xf64> {
  %r = arith.select %c, %x, %y : tensor<?xf64>
  return %r : tensor<?xf64>
}
