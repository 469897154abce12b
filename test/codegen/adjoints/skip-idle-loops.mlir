// RUN: enzyme-opt %s --enzyme-skip-idle-loops | FileCheck %s

// CHECK-LABEL: func.func @generated(
// CHECK: scf.if %arg0
// CHECK-NEXT: scf.for
func.func @generated(%is_chosen: i1, %seed: f64, %dx: memref<8xf64>) attributes {enzyme.generated} {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c8 = arith.constant 8 : index
  %zero = arith.constant 0.0 : f64
  %d = arith.select %is_chosen, %seed, %zero : f64
  scf.for %i = %c0 to %c8 step %c1 {
    %old = memref.load %dx[%i] : memref<8xf64>
    %new = arith.addf %old, %d fastmath<reassoc> : f64
    memref.store %new, %dx[%i] : memref<8xf64>
  }
  return
}
