// RUN: enzyme-opt %s --split-input-file --remove-unnecessary-enzyme-ops | FileCheck %s

// CHECK-LABEL: func.func @done
// CHECK-NOT: "enzyme.
// CHECK: -----
func.func @done(%x: tensor<2xf64>) -> tensor<2xf64> {
  %stack = "enzyme.init"() : () -> !enzyme.Cache<tensor<2xf64>>
  "enzyme.push"(%stack, %x) : (!enzyme.Cache<tensor<2xf64>>, tensor<2xf64>) -> ()
  %y = "enzyme.pop"(%stack) : (!enzyme.Cache<tensor<2xf64>>) -> tensor<2xf64>
  %z = enzyme.ignore_derivatives %y : tensor<2xf64> -> tensor<2xf64>
  return %z : tensor<2xf64>
}

// -----

// Without the op, the pending derivative would be 1 instead of 0.
// CHECK-LABEL: func.func @frozen
// CHECK-NEXT: enzyme.ignore_derivatives
func.func @frozen(%x: f64) -> f64 {
  %y = enzyme.ignore_derivatives %x : f64 -> f64
  return %y : f64
}

func.func @caller(%x: f64) -> f64 {
  %y = call @frozen(%x) : (f64) -> f64
  return %y : f64
}

// CHECK-LABEL: func.func @main
// CHECK-NEXT: enzyme.fwddiff @caller(%arg0, %arg0)
func.func @main(%x: f64) -> f64 {
  %c = enzyme.ignore_derivatives %x : f64 -> f64
  %dy = enzyme.fwddiff @caller(%c, %c) {activity = [#enzyme<activity enzyme_dup>], ret_activity = [#enzyme<activity enzyme_dupnoneed>]} : (f64, f64) -> f64
  return %dy : f64
}
