// RUN: enzyme-opt %s --enzyme-promote-to-registers | FileCheck %s
!m = memref<?x?xf64>
!v = memref<?xf64>

// A row of an elimination: the factor lies in the row that is updated, but before the update.
// CHECK-LABEL: func.func @factor(
// CHECK: scf.if
// CHECK-NEXT: memref.load %{{.*}}[%[[I:.*]], %[[K:.*]]]
// CHECK: scf.for
// CHECK-NOT: memref.load %{{.*}}[%[[I]], %[[K]]]
// CHECK: return
func.func @factor(%a: !m, %i: index, %k: index, %n: index) {
  %c1 = arith.constant 1 : index
  %next = arith.addi %k, %c1 : index
  scf.for %j = %next to %n step %c1 {
    %factor = memref.load %a[%i, %k] : !m
    %above = memref.load %a[%k, %j] : !m
    %product = arith.mulf %factor, %above : f64
    memref.store %product, %a[%i, %j] : !m
  }
  return
}

// The first iteration overwrites the factor.
// CHECK-LABEL: func.func @overwritten(
// CHECK-NOT: memref.load
// CHECK: scf.for
func.func @overwritten(%a: !m, %i: index, %k: index, %n: index) {
  %c1 = arith.constant 1 : index
  scf.for %j = %k to %n step %c1 {
    %factor = memref.load %a[%i, %k] : !m
    %twice = arith.addf %factor, %factor : f64
    memref.store %twice, %a[%i, %j] : !m
  }
  return
}

// Forces on pairs: other additions may meet the sum, since they commute with it.
// CHECK-LABEL: func.func @pairs(
// CHECK: %[[SUM:.*]] = scf.for {{.*}} iter_args
// CHECK-COUNT-1: memref.store
// CHECK-NOT: memref.store
// CHECK: scf.if
// CHECK: arith.addf %{{.*}}, %[[SUM]] fastmath<reassoc>
// CHECK-NEXT: memref.store
func.func @pairs(%f: !v, %g: f64, %i: index, %n: index) {
  %c1 = arith.constant 1 : index
  scf.for %j = %c1 to %n step %c1 {
    %ours = memref.load %f[%i] : !v
    %more = arith.addf %ours, %g fastmath<reassoc> : f64
    memref.store %more, %f[%i] : !v
    %theirs = memref.load %f[%j] : !v
    %other = arith.addf %theirs, %g fastmath<reassoc> : f64
    memref.store %other, %f[%j] : !v
  }
  return
}

// CHECK-LABEL: func.func @lanes(
// CHECK: scf.for {{.*}} -> (tensor<3xf64>)
// CHECK: scf.if
// CHECK-NEXT: enzyme.read
func.func @lanes(%d: memref<3x?xf64>, %g: tensor<3xf64>, %i: index, %n: index) {
  %c1 = arith.constant 1 : index
  scf.for %j = %c1 to %n step %c1 {
    %old = "enzyme.read"(%d, %i) : (memref<3x?xf64>, index) -> tensor<3xf64>
    %new = arith.addf %old, %g fastmath<reassoc> : tensor<3xf64>
    "enzyme.write"(%new, %d, %i) : (tensor<3xf64>, memref<3x?xf64>, index) -> ()
  }
  return
}

// The first sum may be read on its way, and the second keeps its order.
// CHECK-LABEL: func.func @kept(
// CHECK-NOT: iter_args
func.func @kept(%f: !v, %x: !v, %g: f64, %i: index, %n: index) {
  %c1 = arith.constant 1 : index
  scf.for %j = %c1 to %n step %c1 {
    %term = memref.load %x[%j] : !v
    %old = memref.load %f[%i] : !v
    %new = arith.addf %old, %term fastmath<reassoc> : f64
    memref.store %new, %f[%i] : !v
  }
  scf.for %j = %c1 to %n step %c1 {
    %old = memref.load %f[%i] : !v
    %new = arith.addf %old, %g : f64
    memref.store %new, %f[%i] : !v
  }
  return
}

// CHECK-LABEL: func.func @never_run(
// CHECK: iter_args
func.func @never_run(%f: !v, %g: f64, %i: index, %n: index) {
  %c1 = arith.constant 1 : index
  scf.for %k = %c1 to %c1 step %c1 {
    scf.for %j = %c1 to %n step %c1 {
      %old = memref.load %f[%i] : !v
      %new = arith.addf %old, %g fastmath<reassoc> : f64
      memref.store %new, %f[%i] : !v
    }
  }
  return
}

// The adjoint of a dynamic program: an element is read, cleared and added to, beside its row.
// CHECK-LABEL: func.func @interval(
// CHECK: %[[LAST:.*]] = scf.for {{.*}} iter_args(%[[HELD:.*]] =
// CHECK-NEXT: memref.store %[[HELD]]
// CHECK-NEXT: arith.mulf %[[HELD]]
// CHECK-NEXT: scf.yield
// CHECK: memref.store %[[LAST]]
func.func @interval(%d: !v, %g: f64, %n: index) {
  %c1 = arith.constant 1 : index
  scf.for %k = %c1 to %n step %c1 {
    %seed = memref.load %d[%n] : !v
    memref.store %g, %d[%n] : !v
    memref.store %seed, %d[%k] : !v
    %cleared = memref.load %d[%n] : !v
    %next = arith.mulf %seed, %cleared : f64
    memref.store %next, %d[%n] : !v
  }
  return
}
