// RUN: enzyme-opt %s --enzyme-attach-target='vector-bits=256 registers=16' --linalg-generalize-named-ops --enzyme-schedule-linalg --Rpass --verify-diagnostics | FileCheck %s

!m = memref<?x?xf64>
!t = memref<?x?x?xf32>

// CHECK-LABEL: @product(
// CHECK: %[[PANEL:.*]] = memref.alloc({{.*}}) : memref<?x8xf64>
// CHECK: scf.for {{.*}} -> (vector<8xf64>, vector<8xf64>, vector<8xf64>, vector<8xf64>)
// CHECK: vector.load %[[PANEL]]
// CHECK-COUNT-4: vector.maskedstore
func.func @product(%a: !m, %b: !m, %c: !m) {
  // expected-remark @+1 {{tiled: 4 x 8 elements of the result stay in registers}}
  linalg.matmul ins(%a, %b : !m, !m) outs(%c : !m)
  return
}

// CHECK-LABEL: @convolution(
// CHECK-NOT: linalg
func.func @convolution(%x: !t, %w: !t, %y: !t) {
  // expected-remark @+1 {{tiled: 4 x 16 elements}}
  linalg.conv_1d_nwc_wcf ins(%x, %w : !t, !t) outs(%y : !t)
  return
}

// A narrow result has room for more rows.
// CHECK-LABEL: @shortest_paths(
// CHECK-COUNT-8: arith.minsi {{.*}} : vector<4xi32>
func.func @shortest_paths(%a: memref<?x?xi32>, %b: memref<?x3xi32>, %c: memref<?x3xi32>) {
  // expected-remark @+1 {{tiled: 8 x 4 elements}}
  linalg.generic {
    indexing_maps = [affine_map<(i, j, k) -> (i, k)>, affine_map<(i, j, k) -> (k, j)>,
                     affine_map<(i, j, k) -> (i, j)>],
    iterator_types = ["parallel", "parallel", "reduction"]
  } ins(%a, %b : memref<?x?xi32>, memref<?x3xi32>) outs(%c : memref<?x3xi32>) {
  ^bb0(%first: i32, %second: i32, %best: i32):
    %both = arith.addi %first, %second : i32
    %next = arith.minsi %best, %both : i32
    linalg.yield %next : i32
  }
  return
}

// CHECK-LABEL: @no_reuse(
// CHECK: linalg.generic
func.func @no_reuse(%a: !m, %x: memref<?xf64>, %y: memref<?xf64>) {
  linalg.matvec ins(%a, %x : !m, memref<?xf64>) outs(%y : memref<?xf64>)
  return
}
