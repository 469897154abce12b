// RUN: enzyme-opt %s --enzyme-lower-to-llvm | FileCheck %s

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
