// RUN: enzyme-opt %s --enzyme-attach-target='vector-bits=512 registers=32' \
// RUN:     --enzyme-parallelize-loops --canonicalize | FileCheck %s
!lanes = tensor<8xf64>
!d = memref<8x?xf64, strided<[1, 8]>>
!m = memref<?x?xf64>

// Four rows make one addition to memory, and then three of them finish their own parts.
// CHECK-LABEL: func.func @triangle(
// CHECK: scf.for %{{.*}} step %c4
// CHECK: scf.for
// CHECK: enzyme.read
// CHECK-NEXT: arith.addf
// CHECK-NEXT: arith.addf
// CHECK-NEXT: arith.addf
// CHECK-NEXT: arith.addf
// CHECK-NEXT: "enzyme.write"{{.*}} {enzyme.reduction}
// CHECK-COUNT-3: } {enzyme.minor
func.func @triangle(%a: !m, %d: !d, %n: index) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  scf.for %i = %c0 to %n step %c1 {
    scf.for %j = %c0 to %i step %c1 {
      %aij = memref.load %a[%i, %j] : !m
      %term = tensor.splat %aij : !lanes
      %old = "enzyme.read"(%d, %j) : (!d, index) -> !lanes
      %new = arith.addf %old, %term fastmath<reassoc> : !lanes
      "enzyme.write"(%new, %d, %j) : (!lanes, !d, index) -> ()
    }
  }
  return
}

// Each row keeps its order, and no longer waits for itself alone.
// CHECK-LABEL: func.func @ordered(
// CHECK: scf.for {{.*}} -> (f64, f64, f64)
func.func @ordered(%a: !m, %y: memref<?xf64>, %zero: f64, %n: index) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  scf.for %i = %c0 to %n step %c1 {
    %total = scf.for %j = %i to %n step %c1 iter_args(%sum = %zero) -> f64 {
      %aij = memref.load %a[%i, %j] : !m
      %next = arith.addf %sum, %aij : f64
      scf.yield %next : f64
    }
    memref.store %total, %y[%i] : memref<?xf64>
  }
  return
}
