// RUN: enzyme-opt %s --enzyme-predictive-commoning | FileCheck %s
!m = memref<?x?xf64>
!v = memref<?xf64>

// A recurrence of second order loads nothing in its loop.
// CHECK-LABEL: func.func @fibonacci(
// CHECK: scf.for {{.*}} iter_args(%[[OLDER:.*]] = %{{.*}}, %[[OLD:.*]] = %{{.*}}) -> (f64, f64)
// CHECK-NOT: memref.load
// CHECK: %[[NEW:.*]] = arith.addf %[[OLDER]], %[[OLD]]
// CHECK: scf.yield %[[OLD]], %[[NEW]]
func.func @fibonacci(%a: !v, %n: index) {
  %c1 = arith.constant 1 : index
  %c2 = arith.constant 2 : index
  scf.for %i = %c2 to %n step %c1 {
    %j = arith.subi %i, %c2 : index
    %k = arith.subi %i, %c1 : index
    %older = memref.load %a[%j] : !v
    %old = memref.load %a[%k] : !v
    %new = arith.addf %older, %old : f64
    memref.store %new, %a[%i] : !v
  }
  return
}

// Additions to neighbours, here down a column, become one. The last is made after the loop.
// CHECK-LABEL: func.func @neighbours(
// CHECK: scf.for
// CHECK: memref.store
// CHECK-NEXT: scf.yield
// CHECK: scf.if
// CHECK: memref.store
func.func @neighbours(%d: !m, %g: f64, %j: index, %n: index) {
  %c1 = arith.constant 1 : index
  scf.for %i = %c1 to %n step %c1 {
    %up = arith.subi %i, %c1 : index
    %here = memref.load %d[%i, %j] : !m
    %more = arith.addf %here, %g fastmath<reassoc> : f64
    memref.store %more, %d[%i, %j] : !m
    %above = memref.load %d[%up, %j] : !m
    %also = arith.addf %above, %g fastmath<reassoc> : f64
    memref.store %also, %d[%up, %j] : !m
  }
  return
}

// Row k may be row i, and %b may be %a.
// CHECK-LABEL: func.func @met_otherwise(
// CHECK-NOT: iter_args
func.func @met_otherwise(%a: !m, %b: !m, %i: index, %k: index, %n: index) {
  %c1 = arith.constant 1 : index
  scf.for %j = %c1 to %n step %c1 {
    %left = arith.subi %j, %c1 : index
    %old = memref.load %a[%i, %left] : !m
    memref.store %old, %a[%i, %j] : !m
    %other = memref.load %a[%k, %left] : !m
    memref.store %other, %b[%k, %j] : !m
  }
  return
}
