// RUN: enzyme-opt %s --enzyme-attach-target='cache-line-bytes=64' --enzyme-pack-lanes \
// RUN:     --canonicalize | FileCheck %s
!lanes = tensor<8xf64>
!outermost = memref<8x16xf64>
!unknown = memref<8x?xf64, strided<[?, ?]>>
!adjacent = memref<8x?xf64, strided<[1, 8]>>

// The first is always copied, and the others if a test says so. Only the last is copied back.
// CHECK-LABEL: func.func @entry(
// CHECK: memref.alloc() {{.*}} : memref<16x8xf64>
// CHECK: arith.cmpi ne, %strides#0, %c1
// CHECK: scf.if {{.*}} -> (memref<8x?xf64, strided<[1, ?], offset: ?>>)
// CHECK: arith.remui
// CHECK: scf.if {{.*}} -> (memref<8x?xf64, strided<[1, 8]>>)
// CHECK: call @repeats({{.*}}, %arg3, %arg4)
// CHECK-COUNT-1: "enzyme.write"(%{{.*}}, %arg2,
// CHECK-NOT: enzyme.write
// CHECK: return
func.func @entry(%a: !outermost, %b: !unknown, %c: !adjacent, %once: !unknown, %n: index) {
  call @repeats(%a, %b, %c, %once, %n) : (!outermost, !unknown, !adjacent, !unknown, index) -> ()
  return
}
func.func private @repeats(%a: !outermost {llvm.noalias}, %b: !unknown {llvm.noalias},
    %c: !adjacent {llvm.noalias}, %once: !unknown {llvm.noalias}, %n: index)
    attributes {enzyme.generated} {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  scf.for %i = %c0 to %n step %c1 {
    %w = "enzyme.read"(%once, %i) : (!unknown, index) -> !lanes
    scf.for %j = %c0 to %n step %c1 {
      %x = "enzyme.read"(%a, %j) : (!outermost, index) -> !lanes
      %y = "enzyme.read"(%b, %i) : (!unknown, index) -> !lanes
      %z = math.fma %w, %x, %y : !lanes
      "enzyme.write"(%z, %c, %j) : (!lanes, !adjacent, index) -> ()
    }
  }
  return
}
