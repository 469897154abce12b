// RUN: enzyme-opt %s --enzyme-outline-tasks --Rpass --verify-diagnostics | FileCheck %s

// The copies of the shared sum and of the carry are combined after the call.
// CHECK-LABEL: func.func @reductions(
// CHECK: %[[COPIES:.*]] = memref.alloc(%{{.*}}) : memref<?xf64>
// CHECK: memref.alloca() : memref<128xf64>
// CHECK: call @enzyme.task
// CHECK: arith.addf
// CHECK: memref.dealloc %[[COPIES]]
// CHECK: arith.maximumf
func.func @reductions(%x: memref<?xf64>, %sum: memref<4xf64>, %n: index, %init: f64) -> f64 {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  // expected-remark @below {{threaded loop, if a run-time test finds enough work}}
  %r = scf.for %i = %c0 to %n step %c1 iter_args(%most = %init) -> f64 {
    %a = memref.load %x[%i] : memref<?xf64>
    %old = memref.load %sum[%c1] : memref<4xf64>
    %new = arith.addf %old, %a fastmath<reassoc> : f64
    memref.store %new, %sum[%c1] {enzyme.reduction} : memref<4xf64>
    %more = arith.maximumf %most, %a : f64
    scf.yield %more : f64
  } {enzyme.independent}
  return %r : f64
}

// CHECK-LABEL: func.func @left(
// CHECK-NOT: call
// CHECK-NOT: enzyme.independent
// CHECK: return
func.func @left(%x: memref<?xf64>, %held: memref<?xmemref<f64>>, %n: index, %init: f64) -> f64 {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c99 = arith.constant 99 : index
  // expected-remark @below {{not threaded: it has too little work}}
  scf.for %i = %c0 to %c99 step %c1 {
    memref.store %init, %x[%i] : memref<?xf64>
  } {enzyme.independent}
  // expected-remark @below {{not threaded: it frees or stores buffers that outlive it}}
  scf.for %i = %c0 to %n step %c1 {
    %new = memref.alloc() : memref<f64>
    memref.store %new, %held[%i] : memref<?xmemref<f64>>
  } {enzyme.independent}
  // expected-remark @below {{not threaded: a result is no simple reduction of scalars}}
  %r = scf.for %i = %c0 to %n step %c1 iter_args(%angle = %init) -> f64 {
    %a = memref.load %x[%i] : memref<?xf64>
    %next = math.atan2 %angle, %a : f64
    scf.yield %next : f64
  } {enzyme.independent}
  return %r : f64
}

// CHECK-LABEL: func.func private @enzyme.task
// CHECK-SAME: (%[[FIRST:[^:]*]]: index, %[[END:[^:]*]]: index, %[[SIZE:[^:]*]]: index,
// CHECK: scf.for %{{.*}} = %[[FIRST]] to %[[END]] step %[[SIZE]]
// CHECK: %[[OWN:.*]] = scf.if {{.*}} -> (memref<4xf64,
// CHECK: arith.constant -0.0
// CHECK: scf.for {{.*}} iter_args
// CHECK: memref.store %{{.*}}, %[[OWN]][%{{.*}}] : memref<4xf64,
