// RUN: enzyme-opt %s --linalg-generalize-named-ops --enzyme-tensors-to-vectors --Rpass --verify-diagnostics | FileCheck %s

!adjacent = memref<8x5xf64, strided<[1, 8]>>
!unknown = memref<8x5xf64, strided<[?, ?]>>

// CHECK-LABEL: @lanes(
// CHECK: vector.load {{.*}} vector<8xf64>
// CHECK: arith.mulf {{.*}} : vector<8xf64>
// CHECK-COUNT-8: memref.store
// CHECK: scf.if
// CHECK: vector.store
func.func @lanes(%a: !adjacent, %b: memref<8x5xf64>, %c: !unknown, %i: index) {
  // expected-remark @+1 {{vectorized across 8 lanes}}
  %s = "enzyme.read"(%a, %i) : (!adjacent, index) -> tensor<8xf64>
  %p = arith.mulf %s, %s : tensor<8xf64>
  // expected-remark @+1 {{not vectorized: an access to lanes that lie 5 elements apart}}
  "enzyme.write"(%p, %b, %i) : (tensor<8xf64>, memref<8x5xf64>, index) -> ()
  // expected-remark @+1 {{vectorized across 8 lanes}}
  "enzyme.write"(%p, %c, %i) : (tensor<8xf64>, !unknown, index) -> ()
  return
}

// CHECK-LABEL: @too_wide(
// CHECK-NOT: vector
func.func @too_wide(%m: memref<300x5xf64>, %i: index) -> tensor<300xf64> {
  // expected-remark @+1 {{not vectorized: 300 lanes are too many to stay in registers}}
  %s = "enzyme.read"(%m, %i) : (memref<300x5xf64>, index) -> tensor<300xf64>
  return %s : tensor<300xf64>
}

// CHECK-LABEL: @small_product(%arg0: vector<12xf32>, %arg1: vector<3xf32>, %arg2: vector<4xf32>)
// CHECK-COUNT-3: arith.addf {{.*}} : vector<4xf32>
// CHECK-NOT: linalg
func.func private @small_product(%a: tensor<4x3xf32>, %x: tensor<3xf32>, %y: tensor<4xf32>)
    -> tensor<4xf32> {
  // expected-remark @+1 {{vectorized 4 iterations at a time, on tensors in registers}}
  %r = linalg.matvec ins(%a, %x : tensor<4x3xf32>, tensor<3xf32>) outs(%y : tensor<4xf32>)
      -> tensor<4xf32>
  return %r : tensor<4xf32>
}

// CHECK-LABEL: func.func public @exported(%arg0: tensor<4xf32>) -> tensor<4xf32>
// CHECK: arith.negf {{.*}} : vector<4xf32>
func.func public @exported(%x: tensor<4xf32>) -> tensor<4xf32> {
  %r = arith.negf %x : tensor<4xf32>
  return %r : tensor<4xf32>
}
