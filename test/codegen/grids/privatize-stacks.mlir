// RUN: enzyme-opt %s --enzyme-privatize-stacks | FileCheck %s --implicit-check-not=enzyme.push \
// RUN:   --implicit-check-not=enzyme.pop

// The dry run finds the greatest depth, and computes none of the entries.
// CHECK: scf.for
// CHECK-NOT: math.sin
// CHECK: memref.atomic_rmw maxs
// CHECK: %[[TAPE:.*]] = memref.alloc(%{{.*}}, %{{.*}}) : memref<?x?xf64>
// CHECK: %[[SAVED:.*]] = math.sin
// CHECK: memref.store %[[SAVED]], %[[TAPE]]
// CHECK: memref.load %[[TAPE]]
// CHECK: memref.dealloc %[[TAPE]]
func.func @triangle(%x: memref<?xf64> {llvm.noalias}, %n: index) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %stack = "enzyme.init"() : () -> !enzyme.Cache<f64>
  scf.for %i = %c0 to %n step %c1 {
    scf.for %j = %c0 to %i step %c1 {
      %a = memref.load %x[%j] : memref<?xf64>
      %s = math.sin %a : f64
      "enzyme.push"(%stack, %s) : (!enzyme.Cache<f64>, f64) -> ()
    }
  } {enzyme.parallel}
  %last = arith.subi %n, %c1 : index
  scf.for %k = %c0 to %n step %c1 {
    %i = arith.subi %last, %k : index
    scf.for %j = %c0 to %i step %c1 {
      %s = "enzyme.pop"(%stack) : (!enzyme.Cache<f64>) -> f64
      memref.store %s, %x[%i] : memref<?xf64>
    }
  } {enzyme.parallel = "adjoint"}
  return
}
