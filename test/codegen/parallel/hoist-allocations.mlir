// RUN: enzyme-opt %s --enzyme-hoist-allocations | FileCheck %s

// The size of a loop that never runs is not trusted. A size that varies stays in the loop.
// CHECK-LABEL: func.func @sequential(
// CHECK: %[[SIZE:.*]] = arith.select
// CHECK-NEXT: %[[M:.*]] = memref.alloc(%[[SIZE]])
// CHECK-NEXT: scf.for %[[I:.*]] =
// CHECK-NEXT: memref.alloc(%[[I]])
// CHECK: }
// CHECK-NEXT: memref.dealloc %[[M]]
func.func @sequential(%n: index, %size: index) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  scf.for %i = %c0 to %n step %c1 {
    %same = memref.alloc(%size) : memref<?xf64>
    %growing = memref.alloc(%i) : memref<?xf64>
    memref.dealloc %growing : memref<?xf64>
    memref.dealloc %same : memref<?xf64>
  }
  return
}

// CHECK-LABEL: func.func @parallel(
// CHECK: scf.for
// CHECK-NEXT: memref.alloc
func.func @parallel(%n: index) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  scf.for %i = %c0 to %n step %c1 {
    %own = memref.alloc(%n) : memref<?xf64>
    memref.dealloc %own : memref<?xf64>
  } {enzyme.independent}
  return
}
