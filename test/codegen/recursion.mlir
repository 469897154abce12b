// RUN: enzyme-opt %s --enzyme-lower-to-llvm | FileCheck %s

// The last levels of a recursion are loops, and only a function for the higher ones calls itself.

// CHECK-LABEL: llvm.func @leaves(
// CHECK-NOT: llvm.call @leaves(
// CHECK: llvm.func internal @leaves.rest.rest.rest(
// CHECK-NOT: llvm.call @leaves(
// CHECK: llvm.call @leaves.rest.rest.rest(
// CHECK-NOT: llvm.call @leaves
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

// Two stacks that go together hold one record of two words.
// CHECK-LABEL: llvm.func @together(
// CHECK: llvm.store {{.*}} : vector<2xi64>
// CHECK: llvm.load {{.*}} -> vector<2xi64>
func.func @together(%x: f64, %i: index, %n: index) -> (f64, index) {
  %c1 = arith.constant 1 : index
  %s = "enzyme.init"() : () -> !enzyme.Cache<f64>
  %t = "enzyme.init"() : () -> !enzyme.Cache<index>
  scf.for %k = %i to %n step %c1 {
    "enzyme.push"(%s, %x) : (!enzyme.Cache<f64>, f64) -> ()
    "enzyme.push"(%t, %k) : (!enzyme.Cache<index>, index) -> ()
  }
  %y = "enzyme.pop"(%s) : (!enzyme.Cache<f64>) -> f64
  %j = "enzyme.pop"(%t) : (!enzyme.Cache<index>) -> index
  return %y, %j : f64, index
}
