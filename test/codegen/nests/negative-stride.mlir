// RUN: enzyme-opt %s --enzyme-raise-contractions | FileCheck %s

// No view can start before the base of a buffer, so this filter stays in loops.
// CHECK-LABEL: func.func @backwards(
// CHECK-NOT: linalg.generic
func.func @backwards(%x: memref<?xf64, strided<[-1]>>, %y: memref<?xf64>, %n: index) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c16 = arith.constant 16 : index
  scf.for %i = %c16 to %n step %c1 {
    scf.for %k = %c0 to %c16 step %c1 {
      %at = arith.subi %i, %k : index
      %term = memref.load %x[%at] : memref<?xf64, strided<[-1]>>
      %old = memref.load %y[%i] : memref<?xf64>
      %new = arith.addf %old, %term : f64
      memref.store %new, %y[%i] : memref<?xf64>
    }
  }
  return
}
