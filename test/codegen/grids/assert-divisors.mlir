// RUN: enzyme-opt %s --enzyme-assert-divisors | FileCheck %s

// CHECK-LABEL: @scalars
// CHECK: %[[OK:.*]] = arith.cmpi ne, %arg1
// CHECK: cf.assert %[[OK]], "integer division by zero"
// CHECK: arith.divsi
// CHECK-NOT: cf.assert
// CHECK: arith.remui
func.func @scalars(%a: i32, %b: i32) -> i32 {
  %three = arith.constant 3 : i32
  %q = arith.divsi %a, %b : i32
  %r = arith.remui %q, %three : i32
  return %r : i32
}

// CHECK-LABEL: @tensors
// CHECK: linalg.generic
// CHECK: cf.assert
// CHECK: arith.divui {{.*}} : i32
func.func @tensors(%a: tensor<?xi32>) -> tensor<?xi32> {
  %q = arith.divui %a, %a : tensor<?xi32>
  return %q : tensor<?xi32>
}
