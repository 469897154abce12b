// RUN: enzyme-opt %s --enzyme-attach-target='vector-bits=256 registers=16' \
// RUN:     --enzyme-parallelize-batches --Rpass --verify-diagnostics | FileCheck %s

// CHECK-LABEL: func.func @squares(
// CHECK: scf.for %[[I:.*]] = %{{.*}} to %[[DONE:.*]] step %c4
// CHECK: tensor.extract_slice %{{.*}}[%[[I]]] [4] [1]
// CHECK: arith.mulf {{.*}} : tensor<4xf64>
// CHECK: enzyme.write
// CHECK-NEXT: } {enzyme.independent}
// CHECK-NEXT: scf.for %{{.*}} = %[[DONE]]
// CHECK: arith.mulf {{.*}} : f64
// CHECK-NOT: enzyme.independent
func.func @squares(%x: tensor<?xf64>, %n: index) -> tensor<?xf64> {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %empty = tensor.empty(%n) : tensor<?xf64>
  // expected-remark @below {{vectorized batch by 4}}
  %r = scf.for %i = %c0 to %n step %c1 iter_args(%t = %empty) -> tensor<?xf64> {
    %a = tensor.extract %x[%i] : tensor<?xf64>
    %b = arith.mulf %a, %a : f64
    %u = tensor.insert %b into %t[%i] : tensor<?xf64>
    scf.yield %u : tensor<?xf64>
  } {enzyme.lane_by_lane}
  return %r : tensor<?xf64>
}
