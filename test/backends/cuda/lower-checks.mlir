// RUN: enzyme-opt %s --enzyme-lower-checks --mlir-print-local-scope | FileCheck %s

// CHECK: enzyme.checks = [loc("why"("{{.*}}lower-checks.mlir":[[@LINE+13]]:5))]
// CHECK: scf.if %arg4 {
// CHECK-NEXT: } else {
// CHECK: llvm.getelementptr %arg1
// CHECK: memref.atomic_rmw maxs
// CHECK-NEXT: call @enzyme_return()
// CHECK-NOT: cf.assert

func.func @k(%n: index, %status: !llvm.ptr, %scratch: !llvm.ptr, %bytes: index, %ok: i1)
    attributes {enzyme.block_size = 128} {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  scf.for %i = %c0 to %n step %c1 {
    cf.assert %ok, "why"
  } {enzyme.grid}
  return
}
