// RUN: enzyme-opt %s --enzyme-batch \
// RUN:   --enzyme-wrap="infn=power outfn= argTys=enzyme_active retTys=enzyme_active mode=ReverseModeCombined" \
// RUN:   --canonicalize --remove-unnecessary-enzyme-ops --enzyme-simplify-math --arith-raise \
// RUN:   --enzyme-batch-to-stablehlo --enzyme-hlo-opt --cse \
// RUN:   | FileCheck %s --implicit-check-not='{{arith|enzyme|scf|memref|tensor|linalg}}.'
// RUN: enzyme-opt %s --enzyme-expand \
// RUN:   | FileCheck %s --check-prefix=PURE --implicit-check-not='{{arith|enzyme|scf|memref|tensor|linalg}}.'

// CHECK-LABEL: func.func @power(%{{.*}}: tensor<2xf32>, %{{.*}}: tensor<2xf32>) -> tensor<2xf32>
// CHECK: stablehlo.while
// CHECK: stablehlo.dynamic_update_slice {{.*}} -> tensor<5x2xf32>
// CHECK: stablehlo.while
// CHECK: stablehlo.dynamic_slice
func.func @power(%x: tensor<2xf32>) -> tensor<2xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i64>
  %one = stablehlo.constant dense<1> : tensor<i64>
  %five = stablehlo.constant dense<5> : tensor<i64>
  %r:2 = stablehlo.while(%i = %zero, %y = %x) : tensor<i64>, tensor<2xf32>
  cond {
    %more = stablehlo.compare LT, %i, %five : (tensor<i64>, tensor<i64>) -> tensor<i1>
    stablehlo.return %more : tensor<i1>
  } do {
    %j = stablehlo.add %i, %one : tensor<i64>
    %z = stablehlo.multiply %y, %x : tensor<2xf32>
    stablehlo.return %j, %z : tensor<i64>, tensor<2xf32>
  }
  return %r#1 : tensor<2xf32>
}

// CHECK-LABEL: func.func @lanes(
// CHECK-NOT: stablehlo.multiply
// CHECK: stablehlo.concatenate
// CHECK: call @batched_power
// CHECK: stablehlo.slice
// CHECK: stablehlo.broadcast_in_dim
// PURE: call @batched_power
func.func @lanes(%x: tensor<2xf32>) -> tensor<4x2xf32> {
  %ones = arith.constant dense<1.0> : tensor<2xf32>
  %same = arith.mulf %x, %ones : tensor<2xf32>
  %all = enzyme.concat(%x, %same, %ones) : (tensor<2xf32>, tensor<2xf32>, tensor<2xf32>) -> tensor<3x2xf32>
  %y = enzyme.batch @power(%all) {batch_shape = array<i64: 3>} : (tensor<3x2xf32>) -> tensor<3x2xf32>
  %lane = enzyme.extract %y[1] : (tensor<3x2xf32>) -> tensor<2xf32>
  %wide = "enzyme.broadcast"(%lane) {shape = array<i64: 4>} : (tensor<2xf32>) -> tensor<4x2xf32>
  return %wide : tensor<4x2xf32>
}
