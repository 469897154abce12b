// RUN: enzyme-opt %s --enzyme-place-allocas | FileCheck %s

// CHECK-LABEL: func.func @main(
// CHECK: memref.alloca() : memref<4xf64>
// CHECK-NEXT: scf.for
// CHECK-NEXT: %[[HEAP:.*]] = memref.alloc(
// CHECK: memref.dealloc %[[HEAP]]
func.func @main(%n: index, %x: f64) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  scf.for %i = %c0 to %n step %c1 {
    %fixed = memref.alloca() : memref<4xf64>
    %sized = memref.alloca(%n) : memref<?xf64>
    memref.store %x, %fixed[%c0] : memref<4xf64>
    memref.store %x, %sized[%i] : memref<?xf64>
  }
  return
}
