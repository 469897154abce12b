// RUN: enzyme-opt %s --enzyme-merge-stacks | FileCheck %s --check-prefix=MERGED
// RUN: enzyme-opt %s --enzyme-segment-stacks | FileCheck %s --check-prefix=SEGMENTS

// MERGED-LABEL: func.func @main(
// MERGED: %[[RECORD:.*]] = tensor.from_elements {{.*}} : tensor<2xi64>
// MERGED-NEXT: "enzyme.push"(%[[STACK:.*]], %[[RECORD]])
// MERGED: "enzyme.pop"(%[[STACK]])
// MERGED-NOT: enzyme.pop

// SEGMENTS-LABEL: func.func @main(
// SEGMENTS: memref.alloca() : memref<64xmemref<?xf64>>
// SEGMENTS: call @enzyme.grow(
// SEGMENTS: call @enzyme.shrink
// SEGMENTS-LABEL: func.func private @enzyme.grow(
// SEGMENTS-NOT: memref.copy
func.func @main(%x: f64, %i: index) -> (f64, index) {
  %s = "enzyme.init"() : () -> !enzyme.Cache<f64>
  %t = "enzyme.init"() : () -> !enzyme.Cache<index>
  "enzyme.push"(%s, %x) : (!enzyme.Cache<f64>, f64) -> ()
  "enzyme.push"(%t, %i) : (!enzyme.Cache<index>, index) -> ()
  call @between() : () -> ()
  %j = "enzyme.pop"(%t) : (!enzyme.Cache<index>) -> index
  %y = "enzyme.pop"(%s) : (!enzyme.Cache<f64>) -> f64
  return %y, %j : f64, index
}
func.func private @between()
