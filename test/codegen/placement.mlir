// RUN: enzyme-opt %s --enzyme-place-buffers | FileCheck %s

func.func private @use(memref<4xf64>, memref<100000xf64>)

// A small buffer gets one slot in the frame, and a large one moves to the heap.
// CHECK-LABEL: @f(
// CHECK-NEXT: memref.alloca() {{.*}} : memref<4xf64>
// CHECK-NEXT: scf.for
// CHECK: %[[LARGE:.*]] = memref.alloc() {{.*}} : memref<100000xf64>
// CHECK: cf.assert {{.*}} "cannot allocate this buffer"
// CHECK-NEXT: call @use(
// CHECK-NEXT: memref.dealloc %[[LARGE]]
// CHECK-NEXT: }
func.func @f(%n: index) {
  scf.for %i = %n to %n step %n {
    %small = memref.alloc() : memref<4xf64>
    %large = memref.alloca() : memref<100000xf64>
    func.call @use(%small, %large) : (memref<4xf64>, memref<100000xf64>) -> ()
    memref.dealloc %small : memref<4xf64>
  }
  return
}
