// RUN: enzyme-opt %s --enzyme-shorten-guards | FileCheck %s

// CHECK-LABEL: func.func @generated(
// CHECK: %[[ZERO:.*]] = arith.constant 0.0
// CHECK: %[[TERM:.*]] = arith.mulf
// CHECK-NEXT: %[[IS_ZERO:.*]] = arith.cmpf oeq, %arg0, %[[ZERO]]
// CHECK-NEXT: arith.select %[[IS_ZERO]], %[[ZERO]], %[[TERM]]
func.func @generated(%d: f64, %p: f64) -> f64 attributes {enzyme.generated} {
  %zero = arith.constant 0.0 : f64
  %t = arith.mulf %d, %p : f64
  %is_number = arith.cmpf oeq, %t, %t : f64
  %number = arith.select %is_number, %t, %zero : f64
  %is_zero = arith.cmpf oeq, %d, %zero : f64
  %r = arith.select %is_zero, %number, %t : f64
  return %r : f64
}

// The short form would lose the sign of a zero.

// CHECK-LABEL: func.func @written(
// CHECK-COUNT-2: arith.select
func.func @written(%d: f64, %p: f64) -> f64 {
  %zero = arith.constant 0.0 : f64
  %t = arith.mulf %d, %p : f64
  %is_number = arith.cmpf oeq, %t, %t : f64
  %number = arith.select %is_number, %t, %zero : f64
  %is_zero = arith.cmpf oeq, %d, %zero : f64
  %r = arith.select %is_zero, %number, %t : f64
  return %r : f64
}
