// RUN: enzyme-opt %s --enzyme-attach-target='vector-bits=512' --enzyme-vectorize-partially \
// RUN:     --canonicalize | FileCheck %s
!v = memref<?xf64>
!d = memref<8x?xf64, strided<[1, 8]>>

// The primal runs on vectors, and the lanes get its quotient from the stack.
// CHECK-LABEL: func.func @tangent(
// CHECK: %[[TERMS:.*]] = memref.alloca() : memref<8xf64>
// CHECK: %[[Q:.*]] = arith.divf {{.*}} : vector<8xf64>
// CHECK: vector.store %[[Q]], %arg0
// CHECK: vector.store %[[Q]], %[[TERMS]]
// CHECK-NEXT: else
// CHECK: memref.store {{.*}}, %[[TERMS]]
// CHECK: scf.for
// CHECK-NEXT: memref.load %[[TERMS]]
// CHECK-NOT: memref.store
// CHECK: enzyme.write
func.func @tangent(%x: !v {llvm.noalias}, %dx: !d, %y: f64, %n: index) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  scf.for %i = %c0 to %n step %c1 {
    %old = memref.load %x[%i] : !v
    %new = arith.divf %y, %old : f64
    memref.store %new, %x[%i] : !v
    %wide = tensor.splat %new : tensor<8xf64>
    "enzyme.write"(%wide, %dx, %i) : (tensor<8xf64>, !d, index) -> ()
  }
  return
}

// The terms are taken backwards, and added in order.
// CHECK-LABEL: func.func @ordered(
// CHECK: vector.shuffle {{.*}} [7, 6, 5, 4, 3, 2, 1, 0]
// CHECK: math.exp {{.*}} : vector<8xf64>
// CHECK: arith.addf {{.*}} : f64
func.func @ordered(%x: !v, %zero: f64, %n: index) -> f64 {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %total = scf.for %i = %c0 to %n step %c1 iter_args(%sum = %zero) -> f64 {
    %back = arith.subi %n, %i : index
    %xi = memref.load %x[%back] : !v
    %term = math.exp %xi : f64
    %next = arith.addf %sum, %term : f64
    scf.yield %next : f64
  }
  return %total : f64
}

// Only the coefficient of a recurrence can run ahead.
// CHECK-LABEL: func.func @recurrence(
// CHECK: math.sqrt {{.*}} : vector<8xf64>
// CHECK: arith.divf {{.*}} : f64
// CHECK-LABEL: func.func @may_overlap(
// CHECK-NOT: vector
func.func @recurrence(%x: !v {llvm.noalias}, %a: !v, %n: index) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  scf.for %i = %c0 to %n step %c1 {
    %ai = memref.load %a[%i] : !v
    %root = math.sqrt %ai : f64
    %xi = memref.load %x[%i] : !v
    %new = arith.divf %root, %xi : f64
    %next = arith.addi %i, %c1 : index
    memref.store %new, %x[%next] : !v
  }
  return
}
func.func @may_overlap(%x: !v, %a: !v, %n: index) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  scf.for %i = %c0 to %n step %c1 {
    %ai = memref.load %a[%i] : !v
    %root = math.sqrt %ai : f64
    memref.store %root, %x[%i] : !v
  }
  return
}
