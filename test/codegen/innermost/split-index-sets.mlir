// RUN: enzyme-opt %s --enzyme-split-index-sets | FileCheck %s
!m = memref<?x?xf64>
!v = memref<?xf64>

// Shortest paths: the row that is updated holds the distance to %k.
// CHECK-LABEL: func.func @paths(
//  CHECK-SAME:     %[[K:[^:]*]]: index, %[[N:[^:]*]]: index)
//       CHECK:   %[[END:.*]] = arith.minsi %[[N]], %[[K]]
//       CHECK:   scf.for %{{.*}} = %c0 to %[[END]]
//       CHECK:   scf.if
//       CHECK:     memref.store %{{.*}}, %{{.*}}[%{{.*}}, %[[K]]]
//       CHECK:   %[[NEXT:.*]] = arith.addi %[[END]], %c1
//       CHECK:   %[[START:.*]] = arith.maxsi %c0, %[[NEXT]]
//       CHECK:   scf.for %{{.*}} = %[[START]] to %[[N]]
func.func @paths(%i: index, %p: !m, %k: index, %n: index) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  scf.for %j = %c0 to %n step %c1 {
    %direct = memref.load %p[%i, %j] : !m
    %first = memref.load %p[%i, %k] : !m
    %second = memref.load %p[%k, %j] : !m
    %detour = arith.addf %first, %second : f64
    %least = arith.minimumf %direct, %detour : f64
    memref.store %least, %p[%i, %j] : !m
  }
  return
}

// The fixed element is the one that is written, and the other access runs backwards.
// CHECK-LABEL: func.func @relaxation(
//  CHECK-SAME:     %[[I:[^:]*]]: index, %[[N:[^:]*]]: index)
//       CHECK:   %[[POINT:.*]] = arith.subi %[[N]], %[[I]]
//       CHECK:   arith.minsi %[[N]], %[[POINT]]
func.func @relaxation(%x: !v, %i: index, %n: index) {
  %c1 = arith.constant 1 : index
  scf.for %j = %c1 to %n step %c1 {
    %back = arith.subi %n, %j : index
    %own = memref.load %x[%i] : !v
    %other = memref.load %x[%back] : !v
    %product = arith.mulf %own, %other : f64
    memref.store %product, %x[%i] : !v
  }
  return
}

// A carry passes through all three parts.
// CHECK-LABEL: func.func @scaled(
//       CHECK:   %[[FIRST:.*]] = scf.for
//       CHECK:   %[[ONCE:.*]] = scf.if
//       CHECK:   else
//  CHECK-NEXT:     scf.yield %[[FIRST]]
//       CHECK:   scf.for {{.*}} iter_args(%{{.*}} = %[[ONCE]])
func.func @scaled(%x: !v, %k: index, %n: index, %zero: f64) -> f64 {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %total = scf.for %j = %c0 to %n step %c1 iter_args(%sum = %zero) -> f64 {
    %pivot = memref.load %x[%k] : !v
    %old = memref.load %x[%j] : !v
    %new = arith.divf %old, %pivot : f64
    memref.store %new, %x[%j] : !v
    %next = arith.addf %sum, %new : f64
    scf.yield %next : f64
  }
  return %total : f64
}

// The loop ends before it comes to the element.
// CHECK-LABEL: func.func @apart(
//   CHECK-NOT:   scf.if
func.func @apart(%x: !v, %k: index) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  scf.for %j = %c0 to %k step %c1 {
    %pivot = memref.load %x[%k] : !v
    memref.store %pivot, %x[%j] : !v
  }
  return
}
