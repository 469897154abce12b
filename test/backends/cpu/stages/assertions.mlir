// RUN: enzyme-opt %s --enzyme-catch-faults --mlir-print-local-scope | FileCheck %s

// The numbers go on from those of an earlier run.
// CHECK: enzyme.checks = [loc("earlier"), loc("too large"("{{.*}}assertions.mlir":[[@LINE+7]]:5))]
module attributes {enzyme.checks = [loc("earlier")]} {
  func.func @f(%ok: i1) {
    // CHECK: scf.if
    // CHECK-NEXT: } else {
    // CHECK-NEXT: %[[NUMBER:.*]] = llvm.mlir.constant(2 : i32)
    // CHECK-NEXT: llvm.call @_mlir_enzyme_fail(%[[NUMBER]])
    cf.assert %ok, "too large"
    return
  }
}
