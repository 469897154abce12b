// RUN: enzyme-opt %s --enzyme-prepare-for-xla \
// RUN:   | FileCheck %s --check-prefix=PREPARED --implicit-check-not='{{no_inline|enzyme}}'
// RUN: enzyme-opt %s --enzyme-simplify | FileCheck %s --check-prefix=SIMPLE
// RUN: enzyme-opt %s --enzyme-fix-reduction-order | FileCheck %s --check-prefix=ORDER
// RUN: enzyme-opt %s --enzyme-raise-to-stablehlo \
// RUN:   | FileCheck %s --check-prefix=RAISED --implicit-check-not='{{arith|@unused}}'

// PREPARED-LABEL: func.func private @unused(
// PREPARED-NEXT: return %arg0
func.func private @unused(%x: tensor<f32>) -> tensor<f32> attributes {no_inline} {
  %y = "enzyme.ignore_derivatives"(%x) : (tensor<f32>) -> tensor<f32>
  return %y : tensor<f32>
}

// SIMPLE-LABEL: func.func @main(
// SIMPLE: %[[SINE:.*]] = stablehlo.sine
// SIMPLE-NEXT: arith.mulf %[[SINE]], %[[SINE]]

// XLA may add the initial value more than once.

// ORDER-LABEL: func.func @main(
// ORDER: %[[ZERO:.*]] = stablehlo.constant dense<0.0
// ORDER: stablehlo.reduce({{.*}} init: %[[ZERO]])
// ORDER: stablehlo.add

// RAISED-LABEL: func.func @main(
// RAISED: stablehlo.multiply
func.func @main(%x: tensor<4xf32>, %start: tensor<f32>) -> tensor<f32> {
  %a = stablehlo.sine %x : tensor<4xf32>
  %b = stablehlo.sine %x : tensor<4xf32>
  %c = arith.mulf %a, %b : tensor<4xf32>
  %sum = stablehlo.reduce(%c init: %start) applies stablehlo.add across dimensions = [0]
      : (tensor<4xf32>, tensor<f32>) -> tensor<f32>
  return %sum : tensor<f32>
}
