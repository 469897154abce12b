// RUN: enzyme-opt %s --enzyme-attach-target='second-level-bytes=1048576' \
// RUN:     --enzyme-tile-time-loops --canonicalize --Rpass --verify-diagnostics | FileCheck %s
!lanes = tensor<8xf64>
!line = memref<8x?xf64, strided<[1, 8]>>

// Each step reads one point ahead, so it stays one point behind the last.
// CHECK-LABEL: func.func @shift(
// CHECK: scf.if
// CHECK: scf.for %{{.*}} = %{{.*}} step %c4096
// CHECK: scf.for %[[W:.*]] = %{{.*}} step %c256
// CHECK: scf.for %[[T:.*]] = %[[FIRST:.*]] to
// CHECK: %[[STEP:.*]] = arith.subi %[[T]], %[[FIRST]]
// CHECK: arith.subi %[[W]], %[[STEP]]
// CHECK: enzyme.write
// CHECK: } {enzyme.independent, enzyme.versioned}
// CHECK: } else {
// CHECK: enzyme.write
func.func @shift(%d: !line, %steps: index, %n: index) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  // expected-remark @below {{tiled by 32 steps}}
  scf.for %t = %c0 to %steps step %c1 {
    scf.for %i = %c0 to %n step %c1 {
      %next = arith.addi %i, %c1 : index
      %x = "enzyme.read"(%d, %next) : (!line, index) -> !lanes
      "enzyme.write"(%x, %d, %i) : (!lanes, !line, index) -> ()
    }
  }
  return
}

// The first point of a step needs the last of the step before.
// CHECK-LABEL: func.func @mirror(
// CHECK-NOT: scf.if
func.func @mirror(%d: !line, %steps: index, %n: index) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  scf.for %t = %c0 to %steps step %c1 {
    scf.for %i = %c0 to %n step %c1 {
      %opposite = arith.subi %n, %i : index
      %x = "enzyme.read"(%d, %opposite) : (!line, index) -> !lanes
      "enzyme.write"(%x, %d, %i) : (!lanes, !line, index) -> ()
    }
  }
  return
}
