// RUN: enzyme-opt %s --enzyme-hoist-checks | FileCheck %s

// A loop without iterations must not fail.
// CHECK: %[[RUNS:.*]] = arith.cmpi slt, %c0, %arg1
// CHECK: scf.if %[[RUNS]] {
// CHECK: memref.dim
// CHECK: cf.assert {{.*}} "invariant"
// CHECK: scf.for
// CHECK-NOT: "invariant"
// CHECK: cf.assert {{.*}} "varying"
func.func @f(%x: memref<?xf64>, %n: index) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  scf.for %i = %c0 to %n step %c1 {
    %size = memref.dim %x, %c0 : memref<?xf64>
    %fits = arith.cmpi ule, %n, %size : index
    cf.assert %fits, "invariant"
    %inside = arith.cmpi ult, %i, %size : index
    cf.assert %inside, "varying"
  }
  return
}
