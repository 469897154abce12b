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
