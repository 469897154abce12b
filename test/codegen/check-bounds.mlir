// RUN: enzyme-opt %s --enzyme-check-bounds | FileCheck %s
// RUN: enzyme-opt %s --enzyme-drop-alignment | FileCheck %s --check-prefix=UNALIGNED

// CHECK-LABEL: func.func @proved(
// CHECK-NOT: cf.assert
func.func @proved(%x: memref<?xf64>, %v: f64) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %n = memref.dim %x, %c0 : memref<?xf64>
  scf.for %i = %c0 to %n step %c1 {
    memref.store %v, %x[%i] : memref<?xf64>
  }
  return
}

// CHECK-LABEL: func.func @hoisted(
// CHECK: cf.assert {{.*}} "'memref.store' is out of bounds in dimension 0"
// CHECK: scf.for
// CHECK-NOT: cf.assert
func.func @hoisted(%x: memref<?xf64>, %n: index, %v: f64) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  scf.for %i = %c0 to %n step %c1 {
    memref.store %v, %x[%i] : memref<?xf64>
  }
  return
}

// CHECK-LABEL: func.func @indirect(
// CHECK: scf.for
// CHECK: memref.load
// CHECK: cf.assert {{.*}} dimension 0"
// CHECK-NEXT: memref.store
func.func @indirect(%x: memref<?xf64>, %at: memref<4xindex>, %v: f64) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c4 = arith.constant 4 : index
  scf.for %i = %c0 to %c4 step %c1 {
    %j = memref.load %at[%i] : memref<4xindex>
    memref.store %v, %x[%j] : memref<?xf64>
  }
  return
}

// CHECK-LABEL: func.func @repeated_in_branch(
// CHECK: cf.assert
// CHECK: scf.for
// CHECK-NOT: cf.assert
// CHECK: return
func.func @repeated_in_branch(%x: memref<?xf64>, %n: index, %v: f64) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  scf.for %i = %c0 to %n step %c1 {
    %old = memref.load %x[%i] : memref<?xf64>
    %is_less = arith.cmpf olt, %old, %v : f64
    scf.if %is_less {
      memref.store %v, %x[%i] : memref<?xf64>
    }
  }
  return
}

// UNALIGNED-LABEL: func.func @promised(
// UNALIGNED-NEXT: memref.load %arg0[]
func.func @promised(%x: memref<f64>) -> f64 {
  %aligned = memref.assume_alignment %x, 64 : memref<f64>
  %v = memref.load %aligned[] : memref<f64>
  return %v : f64
}
