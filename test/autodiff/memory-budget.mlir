// RUN: enzyme-opt %s --enzyme-assign-budgets='bytes=4096 restarts' \
// RUN:   | FileCheck %s --check-prefix=MARK --implicit-check-not=enzyme.restarts
// RUN: enzyme-opt %s --enzyme-assign-budgets='bytes=4096 restarts' --enzyme-expand-requests \
// RUN:   --Rpass=checkpointed 2>&1 | FileCheck %s

#carry = [#enzyme<activity enzyme_active>, #enzyme<activity enzyme_const>]
#result = [#enzyme<activity enzyme_activenoneed>]

// CHECK-DAG: :[[@LINE+2]]:11: remark: checkpointed when the tape would exceed the memory budget of 4,096 bytes
func.func private @iterate(%x: f64, %steps: index) -> f64 {
  %last = affine.for %t = 0 to %steps iter_args(%y = %x) -> f64 {
    %next = math.sin %y : f64
    affine.yield %next : f64
  }
  return %last : f64
}
// CHECK-DAG: :[[@LINE+2]]:11: remark: not checkpointed, however large its tape: it has effects that must not be repeated
func.func private @report(%x: f64, %steps: index) -> f64 {
  %last = affine.for %t = 0 to %steps iter_args(%y = %x) -> f64 {
    %next = math.sin %y : f64
    vector.print %t : index
    affine.yield %next : f64
  }
  return %last : f64
}
func.func private @short(%x: f64, %steps: index) -> f64 {
  %last = affine.for %t = 0 to 512 iter_args(%y = %x) -> f64 {
    %next = math.sin %y : f64
    affine.yield %next : f64
  }
  return %last : f64
}
func.func private @opted_out(%x: f64, %steps: index) -> f64 {
  %last = affine.for %t = 0 to %steps iter_args(%y = %x) -> f64 {
    %next = math.sin %y : f64
    affine.yield %next : f64
  } {enzyme.enable_checkpointing = false}
  return %last : f64
}
func.func private @elementwise(%x: memref<?xf64>, %n: index) {
  affine.for %i = 0 to %n {
    %old = affine.load %x[%i] : memref<?xf64>
    %new = math.sin %old : f64
    affine.store %new, %x[%i] : memref<?xf64>
  }
  return
}
func.func private @again(%x: f64, %steps: index) -> f64 {
  %y = call @iterate(%x, %steps) : (f64, index) -> f64
  return %y : f64
}

// MARK-LABEL: func.func @main(
// MARK: enzyme.autodiff @iterate{{.*}}enzyme.memory_budget = 4096 : i64, enzyme.restarts
// A second call would load what the first has stored.
// MARK: enzyme.autodiff @again{{.*}}enzyme.memory_budget = 4096
// MARK: scf.forall
// MARK-NOT: enzyme.memory_budget
// MARK: return
func.func @main(%x: f64, %n: index, %out: memref<f64>, %m: memref<?xf64>, %dm: memref<?xf64>) {
  linalg.fill ins(%x : f64) outs(%dm : memref<?xf64>)
  %a = enzyme.autodiff @iterate(%x, %n, %x) {activity = #carry, ret_activity = #result}
      : (f64, index, f64) -> f64
  %before = memref.load %out[] : memref<f64>
  memref.store %a, %out[] : memref<f64>
  %whole = arith.fptosi %before : f64 to i64
  %late = arith.index_cast %whole : i64 to index
  %b = enzyme.autodiff @again(%x, %late, %x) {activity = #carry, ret_activity = #result}
      : (f64, index, f64) -> f64
  %c = enzyme.autodiff @report(%x, %n, %x) {activity = #carry, ret_activity = #result}
      : (f64, index, f64) -> f64
  %d = enzyme.autodiff @short(%x, %n, %x) {activity = #carry, ret_activity = #result}
      : (f64, index, f64) -> f64
  %e = enzyme.autodiff @opted_out(%x, %n, %x) {activity = #carry, ret_activity = #result}
      : (f64, index, f64) -> f64
  enzyme.autodiff @elementwise(%m, %dm, %n) {
    activity = [#enzyme<activity enzyme_dup>, #enzyme<activity enzyme_const>], ret_activity = []
  } : (memref<?xf64>, memref<?xf64>, index) -> ()
  scf.forall (%i) in (%n) {
    %f = enzyme.autodiff @again(%x, %n, %x) {
      activity = #carry, ret_activity = #result, strong_zero = true
    } : (f64, index, f64) -> f64
  }
  return
}

// This request has had effects by its second iteration, but its size is known at the start.
// CHECK-LABEL: func.func @training(
// CHECK: cf.assert {{.*}} "the tape would exceed the memory budget
// CHECK-NEXT: affine.for
func.func @training(%weight: memref<f64>, %n: index) {
  affine.for %epoch = 0 to 100 {
    %x = affine.load %weight[] : memref<f64>
    %dx = enzyme.autodiff @iterate(%x, %n, %x) {
      activity = #carry, ret_activity = #result, strong_zero = true
    } : (f64, index, f64) -> f64
    affine.store %dx, %weight[] : memref<f64>
  }
  return
}

// Where the call can start again, there is only a test.
// CHECK-LABEL: func.func private @diffeiterate(
// CHECK: cf.assert {{.*}} "the tape would exceed the memory budget
// CHECK-NOT: call

// CHECK-LABEL: func.func private @diffeagain(
// CHECK: %[[OVER:.*]] = arith.cmpf ogt
// CHECK-NEXT: scf.if %[[OVER]]
// CHECK-NEXT: call @again.derivative
// CHECK: } else {
// CHECK-NEXT: memref.alloc

// These cannot be replayed, always fit, were told not to, or tape no more than their data.
// CHECK-LABEL: func.func private @differeport(
// CHECK-NOT: arith.cmpf ogt
