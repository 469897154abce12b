// RUN: enzyme-opt %s --enzyme-restore-parallel-loops | FileCheck %s --implicit-check-not=enzyme.parallel

// CHECK-LABEL: func.func @own_elements(
// CHECK: scf.parallel
func.func @own_elements(%d: f64, %dx: memref<?xf64>, %n: index) attributes {enzyme.generated} {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  scf.for %i = %c0 to %n step %c1 {
    %old = memref.load %dx[%i] : memref<?xf64>
    %new = arith.addf %old, %d : f64
    memref.store %new, %dx[%i] : memref<?xf64>
  } {enzyme.parallel = "adjoint"}
  return
}

// CHECK-LABEL: func.func @one_element(
// CHECK: scf.for
func.func @one_element(%d: f64, %dx: memref<?xf64>, %n: index) attributes {enzyme.generated} {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  scf.for %i = %c0 to %n step %c1 {
    %old = memref.load %dx[%c0] : memref<?xf64>
    %new = arith.addf %old, %d : f64
    memref.store %new, %dx[%c0] : memref<?xf64>
  } {enzyme.parallel = "adjoint"}
  return
}
