// RUN: enzyme-opt %s --enzyme-interchange-loops | FileCheck %s
!m = memref<?x?xf64>
!v = memref<?xf64>

// The adjoint of the sums of columns.
// CHECK-LABEL: func.func @columns(
// CHECK-SAME: %[[M:[^ ]*]]: index, %[[N:[^ ]*]]: index)
// CHECK: scf.for %[[K:.*]] = %{{.*}} to %[[M]]
// CHECK-NEXT: scf.for %[[J:.*]] = %{{.*}} to %[[N]]
// CHECK: memref.store %{{.*}}[%[[K]], %[[J]]]
func.func @columns(%d: !m {llvm.noalias}, %g: !v, %m: index, %n: index) {
  %c1 = arith.constant 1 : index
  scf.for %j = %c1 to %n step %c1 {
    scf.for %k = %c1 to %m step %c1 {
      %term = memref.load %g[%j] : !v
      %old = memref.load %d[%k, %j] : !m
      %new = arith.addf %old, %term fastmath<reassoc> : f64
      memref.store %new, %d[%k, %j] : !m
    }
  }
  return
}

// A transposed product, whose inner bound is computed in the outer loop, and whose sum it shares.
// CHECK-LABEL: func.func @transposed(
// CHECK: %[[NEXT:.*]] = arith.addi
// CHECK: scf.for %[[K:.*]] = %[[NEXT]]
// CHECK-NEXT: scf.for %[[J:.*]] =
// CHECK: memref.load %{{.*}}[%[[K]], %[[J]]]
func.func @transposed(%d: !v {llvm.noalias}, %a: !m, %i: index, %n: index) {
  %c1 = arith.constant 1 : index
  scf.for %j = %c1 to %n step %c1 {
    %next = arith.addi %i, %c1 : index
    scf.for %k = %next to %n step %c1 {
      %term = memref.load %a[%k, %j] : !m
      %old = memref.load %d[%k] : !v
      %new = arith.addf %old, %term fastmath<reassoc> : f64
      memref.store %new, %d[%k] : !v
    }
  }
  return
}

// A sweep down the columns, from right to left.
// CHECK-LABEL: func.func @sweep(
// CHECK: scf.for %[[K:.*]] =
// CHECK: scf.for %[[J:.*]] =
// CHECK: %[[BACK:.*]] = arith.subi %{{.*}}, %[[J]]
// CHECK: memref.store %{{.*}}[%[[K]], %[[BACK]]]
func.func @sweep(%d: !m, %n: index) {
  %c1 = arith.constant 1 : index
  scf.for %j = %c1 to %n step %c1 {
    %back = arith.subi %n, %j : index
    scf.for %k = %c1 to %n step %c1 {
      %above = arith.subi %k, %c1 : index
      %term = memref.load %d[%above, %back] : !m
      %old = memref.load %d[%k, %back] : !m
      %new = arith.addf %old, %term fastmath<reassoc> : f64
      memref.store %new, %d[%k, %back] : !m
    }
  }
  return
}

// A projection of each column. Its sum gets a row, for a block of columns.
// CHECK-LABEL: func.func @project(
// CHECK: %[[SUMS:.*]] = memref.alloc() : memref<128xf64>
// CHECK: scf.for %[[BLOCK:.*]] =
// CHECK: memref.store %{{.*}}, %[[SUMS]]
// CHECK: scf.for %[[K:.*]] = %c0
// CHECK-NEXT: scf.for %[[J:.*]] = %[[BLOCK]]
// CHECK: memref.load %{{.*}}[%[[K]], %[[J]]]
// CHECK: scf.for %[[K:.*]] = %c0
// CHECK-NEXT: scf.for %[[J:.*]] = %[[BLOCK]]
// CHECK: memref.store %{{.*}}[%[[K]], %[[J]]]
func.func @project(%d: !m, %n: index) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %zero = arith.constant 0.0 : f64
  scf.for %j = %c0 to %n step %c1 {
    %sum = scf.for %k = %c0 to %n step %c1 iter_args(%s = %zero) -> f64 {
      %term = memref.load %d[%k, %j] : !m
      %next = arith.addf %s, %term fastmath<reassoc> : f64
      scf.yield %next : f64
    }
    scf.for %k = %c0 to %n step %c1 {
      %old = memref.load %d[%k, %j] : !m
      %new = arith.addf %old, %sum fastmath<reassoc> : f64
      memref.store %new, %d[%k, %j] : !m
    }
  }
  return
}

// Each column needs the one before it, from the row below.
// CHECK-LABEL: func.func @skewed(
// CHECK: scf.for %[[J:.*]] =
// CHECK: scf.for %[[K:.*]] =
// CHECK: memref.store %{{.*}}[%[[K]], %[[J]]]
func.func @skewed(%d: !m, %n: index) {
  %c1 = arith.constant 1 : index
  scf.for %j = %c1 to %n step %c1 {
    %left = arith.subi %j, %c1 : index
    scf.for %k = %c1 to %n step %c1 {
      %below = arith.addi %k, %c1 : index
      %term = memref.load %d[%below, %left] : !m
      %old = memref.load %d[%k, %j] : !m
      %new = arith.addf %old, %term fastmath<reassoc> : f64
      memref.store %new, %d[%k, %j] : !m
    }
  }
  return
}
