// RUN: enzyme-opt %s \
// RUN:   --enzyme-wrap="infn=main argTys=enzyme_active retTys=enzyme_active mode=ReverseModeCombined width=2" \
// RUN:   | FileCheck %s

// CHECK: func.func @main(
// CHECK-SAME: tensor<4xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"x"}]>}
// CHECK-SAME: tensor<2xf32> {sdy.sharding = #sdy.sharding<@mesh, [{?}]>}
// CHECK-SAME: -> (tensor<2x4xf32> {sdy.sharding = #sdy.sharding<@mesh, [{?}, {"x"}]>})
// CHECK: sdy.sharding_constraint %{{.*}} <@mesh, [{"x"}]> : tensor<4xf32>
// CHECK: sdy.sharding_constraint %{{.*}} <@mesh, [{?}, {"x"}]> : tensor<2x4xf32>

sdy.mesh @mesh = <["x"=2]>
func.func @main(%x: tensor<4xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"x"}]>}) -> (tensor<f32> {sdy.sharding = #sdy.sharding<@mesh, []>}) {
  %s = sdy.sharding_constraint %x <@mesh, [{"x"}]> : tensor<4xf32>
  %t = stablehlo.sine %s {sdy.sharding = #sdy.sharding_per_value<[<@mesh, [{"x"}]>]>} : tensor<4xf32>
  %z = stablehlo.constant dense<0.0> : tensor<f32>
  %y = stablehlo.reduce(%t init: %z) applies stablehlo.add across dimensions = [0] : (tensor<4xf32>, tensor<f32>) -> tensor<f32>
  return %y : tensor<f32>
}
