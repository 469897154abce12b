// RUN: enzyme-opt %s --enzyme-coalesce | FileCheck %s

// CHECK-LABEL: @whole_rows
// CHECK: %[[ROW:.*]] = memref.subview %arg0
// CHECK: %[[OWN:.*]] = memref.alloc() : memref<1x8xf64>
// CHECK: memref.copy %[[ROW]], %[[OWN]] {enzyme.copy_in}
// CHECK: memref.load %[[OWN]]
// CHECK: memref.store %{{.*}}, %[[OWN]]
// CHECK: memref.copy %[[OWN]], %[[ROW]] {enzyme.copy_out}
func.func @whole_rows(%x: memref<?x8xf64> {llvm.noalias}, %n: index) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c8 = arith.constant 8 : index
  scf.for %i = %c0 to %n step %c1 {
    scf.for %j = %c0 to %c8 step %c1 {
      %a = memref.load %x[%i, %j] : memref<?x8xf64>
      %b = arith.negf %a : f64
      memref.store %b, %x[%i, %j] : memref<?x8xf64>
    }
  } {enzyme.grid}
  return
}

// Two iterations have each row, so the copy of one would undo the work of the other.
// CHECK-LABEL: @shared_rows
// CHECK-NOT: memref.copy
func.func @shared_rows(%x: memref<?x8xf64> {llvm.noalias}, %n: index) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c2 = arith.constant 2 : index
  %c8 = arith.constant 8 : index
  scf.for %i = %c0 to %n step %c1 {
    %row = arith.divui %i, %c2 : index
    %half = arith.remui %i, %c2 : index
    scf.for %k = %c0 to %c8 step %c2 {
      %j = arith.addi %k, %half : index
      %a = memref.load %x[%row, %j] : memref<?x8xf64>
      %b = arith.negf %a : f64
      memref.store %b, %x[%row, %j] : memref<?x8xf64>
    }
  } {enzyme.grid}
  return
}
