// RUN: enzyme-opt %s --enzyme-expand --split-input-file | FileCheck %s --implicit-check-not=lane_max

// One loop runs while any lane goes on, and a select keeps the others as they were.
// CHECK-LABEL: func.func private @batched_double(
//       CHECK:   stablehlo.reduce{{.*}} applies stablehlo.or
//       CHECK:   stablehlo.while
//   CHECK-NOT:   stablehlo.while
//       CHECK:     stablehlo.add {{.*}} : tensor<3xf64>
//       CHECK:     stablehlo.select {{.*}} tensor<3xf64>
//       CHECK:     stablehlo.reduce{{.*}} applies stablehlo.or
func.func private @double(%x: tensor<f64>, %limit: tensor<f64>) -> tensor<f64> {
  %y = stablehlo.while(%v = %x) : tensor<f64> cond {
    %more = stablehlo.compare LT, %v, %limit : (tensor<f64>, tensor<f64>) -> tensor<i1>
    stablehlo.return %more : tensor<i1>
  } do {
    %next = stablehlo.add %v, %v : tensor<f64>
    stablehlo.return %next : tensor<f64>
  }
  return %y : tensor<f64>
}
func.func @main(%x: tensor<3xf64>, %limit: tensor<f64>) -> tensor<3xf64> {
  %y = enzyme.batch @double(%x, %limit) {batch_shape = array<i64: 3>}
    : (tensor<3xf64>, tensor<f64>) -> tensor<3xf64>
  return %y : tensor<3xf64>
}

// -----

// An unknown call may fail on what an idle lane holds, so the lanes run one by one.
// CHECK-LABEL: func.func private @batched_guarded(
//       CHECK:   stablehlo.while
//       CHECK:     stablehlo.if
//       CHECK:       stablehlo.custom_call @unknown({{.*}}) : (tensor<f64>) -> tensor<f64>
func.func private @guarded(%c: tensor<i1>, %x: tensor<f64>) -> tensor<f64> {
  %y = "stablehlo.if"(%c) ({
    %r = stablehlo.custom_call @unknown(%x) : (tensor<f64>) -> tensor<f64>
    stablehlo.return %r : tensor<f64>
  }, {
    stablehlo.return %x : tensor<f64>
  }) : (tensor<i1>) -> tensor<f64>
  return %y : tensor<f64>
}
func.func @main(%c: tensor<3xi1>, %x: tensor<3xf64>) -> tensor<3xf64> {
  %y = enzyme.batch @guarded(%c, %x) {batch_shape = array<i64: 3>}
    : (tensor<3xi1>, tensor<3xf64>) -> tensor<3xf64>
  return %y : tensor<3xf64>
}
