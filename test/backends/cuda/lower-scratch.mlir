// RUN: enzyme-opt %s --enzyme-lower-scratch | FileCheck %s --implicit-check-not=memref.dealloc \
// RUN:   --implicit-check-not='memref.alloc('

// A thread whose share is too small says so and stops. Its elements lie a warp apart.
// CHECK: llvm.getelementptr %arg2
// CHECK: cf.assert %{{.*}}, "cannot allocate this buffer"
// CHECK: arith.cmpi ugt, %{{.*}}, %arg3
// CHECK: memref.atomic_rmw maxs
// CHECK-NEXT: call @enzyme_return()
// CHECK: %[[AT:.*]] = arith.muli %{{.*}}, %c32
// CHECK-NEXT: memref.store %arg4, %{{.*}}[%[[AT]]]
func.func @k(%n: index, %status: !llvm.ptr, %scratch: !llvm.ptr, %bytes: index, %a: f64)
    attributes {enzyme.block_size = 128} {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  scf.for %i = %c0 to %n step %c1 {
    %tape = memref.alloc(%n) : memref<?xf64>
    memref.store %a, %tape[%i] : memref<?xf64>
    memref.dealloc %tape : memref<?xf64>
  } {enzyme.grid}
  return
}
