// RUN: enzyme-opt %s --enzyme-attach-target='cache-line-bytes=64' --enzyme-prefetch-lanes \
// RUN:     --canonicalize | FileCheck %s
!eight = memref<8x?x?xf64, strided<[1, ?, 8]>>
!sixteen = memref<16x?xf64, strided<[1, 16]>>

// Neighbours in a row share a prefetch. A column, a backward walk and each line of lanes get one.
// CHECK-LABEL: func.func @walks(
// CHECK-SAME: %[[I:[^:]*]]: index, %{{.*}}: index)
// CHECK: scf.for %[[J:.*]] =
// CHECK: memref.prefetch %arg0[%c0, %[[I]], %{{.*}}]
// CHECK-NOT: memref.prefetch
// CHECK: %[[BELOW:.*]] = arith.addi %[[J]], %c32
// CHECK: memref.prefetch %arg0[%c0, %[[BELOW]], %[[I]]]
// CHECK: %c-16
// CHECK: memref.prefetch %arg1[%c0,
// CHECK: memref.prefetch %arg1[%c8,
// CHECK-NOT: memref.prefetch
func.func @walks(%a: !eight, %b: !sixteen, %apart: memref<8x?xf64>, %i: index, %n: index) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  scf.for %j = %c0 to %n step %c1 {
    %next = arith.addi %j, %c1 : index
    %x = "enzyme.read"(%a, %i, %j) : (!eight, index, index) -> tensor<8xf64>
    %y = "enzyme.read"(%a, %i, %next) : (!eight, index, index) -> tensor<8xf64>
    "enzyme.write"(%x, %a, %j, %i) : (tensor<8xf64>, !eight, index, index) -> ()
    %back = arith.subi %n, %j : index
    %z = "enzyme.read"(%b, %back) : (!sixteen, index) -> tensor<16xf64>
    "enzyme.write"(%y, %apart, %j) : (tensor<8xf64>, memref<8x?xf64>, index) -> ()
  }
  return
}
