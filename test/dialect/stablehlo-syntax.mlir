// RUN: enzyme-opt %s --emit-bytecode | enzyme-opt \
// RUN:   | enzyme-opt --enzyme --inline --canonicalize --symbol-dce | FileCheck %s

func.func private @total(%x: tensor<2xf64>) -> tensor<f64> {
  %zero = stablehlo.constant dense<0.0> : tensor<f64>
  %s = chlo.sinh %x : tensor<2xf64> -> tensor<2xf64>
  %y = stablehlo.reduce(%s init: %zero) applies stablehlo.add across dimensions = [0]
      : (tensor<2xf64>, tensor<f64>) -> tensor<f64>
  return %y : tensor<f64>
}

// CHECK-NOT: func.func private
// CHECK-LABEL: func.func @main(
// CHECK: chlo.cosh
// CHECK: %[[DY:.*]] = stablehlo.reduce({{.*}}) applies stablehlo.add across dimensions = [0]
// CHECK-NEXT: check.expect_eq_const %[[DY]], dense<2.000000e+00> : tensor<f64>
// CHECK-NEXT: check.expect_almost_eq_const %[[DY]], dense<2.000000e+00> : tensor<f64>, tolerance = 1.000000e-01
// CHECK-NEXT: check.expect_eq %[[DY]], %[[DY]] : tensor<f64>
// CHECK-NEXT: check.expect_close %[[DY]], %[[DY]], max_ulp_difference = 3 : tensor<f64>, tensor<f64>
// CHECK-NOT: func.func
func.func @main(%x: tensor<2xf64>, %dx: tensor<2xf64>) {
  %dy = enzyme.fwddiff @total(%x, %dx) {
    activity = [#enzyme<activity enzyme_dup>], ret_activity = [#enzyme<activity enzyme_dupnoneed>]
  } : (tensor<2xf64>, tensor<2xf64>) -> tensor<f64>
  check.expect_eq_const %dy, dense<2.0> : tensor<f64>
  check.expect_almost_eq_const %dy, dense<2.0> : tensor<f64>, tolerance = 0.1
  check.expect_eq %dy, %dy : tensor<f64>
  check.expect_close %dy, %dy, max_ulp_difference = 3 : tensor<f64>, tensor<f64>
  return
}
