// RUN: enzyme-opt %s --enzyme-reorder-accumulations | FileCheck %s

// CHECK-LABEL: func.func @generated(
// CHECK: scf.for %[[I:.*]] =
// CHECK-NEXT: memref.load %arg1[%[[I]]]
func.func @generated(%d: f64, %dx: memref<8xf64>) attributes {enzyme.generated} {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c7 = arith.constant 7 : index
  %c8 = arith.constant 8 : index
  scf.for %k = %c0 to %c8 step %c1 {
    %i = arith.subi %c7, %k : index
    %old = memref.load %dx[%i] : memref<8xf64>
    %new = arith.addf %old, %d fastmath<reassoc> : f64
    memref.store %new, %dx[%i] : memref<8xf64>
  }
  return
}

// The rows are not gathered, which would divide even if there are none.
// CHECK-LABEL: func.func @divided(
// CHECK-NOT: arith.divui
// CHECK: scf.for
// CHECK-NEXT: arith.divui
func.func @divided(%d: f64, %dx: memref<?x?xf64>, %rows: index, %all: index)
    attributes {enzyme.generated} {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  scf.for %k = %c0 to %rows step %c1 {
    %columns = arith.divui %all, %rows : index
    %below = arith.subi %rows, %k : index
    %bottom = arith.subi %rows, %c1 : index
    %i = arith.subi %bottom, %k : index
    %last = arith.subi %columns, %c1 : index
    scf.for %l = %c0 to %columns step %c1 {
      %j = arith.subi %last, %l : index
      %a = memref.load %dx[%i, %j] : memref<?x?xf64>
      %b = arith.addf %a, %d fastmath<reassoc> : f64
      memref.store %b, %dx[%i, %j] : memref<?x?xf64>
      %c = memref.load %dx[%below, %j] : memref<?x?xf64>
      %e = arith.addf %c, %d fastmath<reassoc> : f64
      memref.store %e, %dx[%below, %j] : memref<?x?xf64>
    }
  }
  return
}
