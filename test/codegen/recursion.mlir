// RUN: enzyme-opt %s --enzyme-inline-base-cases | FileCheck %s

// An enumeration, whose depth decides for all the calls: the last three levels are plain loops.
// CHECK-LABEL: func.func @leaves(
// CHECK-NOT: call @leaves(
// CHECK: func.func private @leaves.rest.rest.rest(
// CHECK: scf.if
// CHECK-NOT: call
// CHECK: } else {
// CHECK: call @leaves.rest.rest.rest(
func.func @leaves(%depth: index, %x: f64) -> f64 {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %is_leaf = arith.cmpi eq, %depth, %c0 : index
  %r = scf.if %is_leaf -> f64 {
    scf.yield %x : f64
  } else {
    %less = arith.subi %depth, %c1 : index
    %sum = scf.for %i = %c0 to %depth step %c1 iter_args(%s = %x) -> f64 {
      %t = func.call @leaves(%less, %s) : (index, f64) -> f64
      %u = arith.addf %s, %t : f64
      scf.yield %u : f64
    }
    scf.yield %sum : f64
  }
  return %r : f64
}

// A pairwise sum, whose halves have a test each.
// CHECK-LABEL: func.func private @sum.rest(
// CHECK: memref.load
// CHECK: call @sum.rest(
// CHECK: memref.load
// CHECK: call @sum.rest(
func.func @sum(%x: memref<?xf64>, %from: index, %n: index) -> f64 {
  %c1 = arith.constant 1 : index
  %is_one = arith.cmpi ule, %n, %c1 : index
  %r = scf.if %is_one -> f64 {
    %term = memref.load %x[%from] : memref<?xf64>
    scf.yield %term : f64
  } else {
    %half = arith.shrui %n, %c1 : index
    %middle = arith.addi %from, %half : index
    %other = arith.subi %n, %half : index
    %a = func.call @sum(%x, %from, %half) : (memref<?xf64>, index, index) -> f64
    %b = func.call @sum(%x, %middle, %other) : (memref<?xf64>, index, index) -> f64
    %both = arith.addf %a, %b : f64
    scf.yield %both : f64
  }
  return %r : f64
}

// A walk of a tree in memory, which makes no call for a missing child.
// CHECK-LABEL: func.func private @clear.rest(
// CHECK: scf.for
// CHECK: memref.load
// CHECK: scf.if
// CHECK-NEXT: call @clear.rest(
func.func @clear(%children: memref<?x4xindex>, %node: index) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c4 = arith.constant 4 : index
  %exists = arith.cmpi sge, %node, %c0 : index
  scf.if %exists {
    scf.for %k = %c0 to %c4 step %c1 {
      %child = memref.load %children[%node, %k] : memref<?x4xindex>
      func.call @clear(%children, %child) : (memref<?x4xindex>, index) -> ()
      memref.store %c0, %children[%node, %k] : memref<?x4xindex>
    }
  }
  return
}
