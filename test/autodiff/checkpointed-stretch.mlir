// RUN: enzyme-opt %s --enzyme-mark-entries --enzyme-expand-requests=final | FileCheck %s
!v = memref<?xf64>
#dup = #enzyme<activity enzyme_dup>

// The gradient of a stretch knows that the shadow overlaps nothing. Its sweeps start at 0 and 1 in
// turn, and need no stack.
// CHECK: func.func private @{{.*}}.gradient(
// CHECK-SAME: memref<?xf64> {llvm.noalias}
// CHECK-SAME: memref<?xf64> {llvm.noalias}
// CHECK-NOT: enzyme.push
// CHECK: return
func.func private @alternate(%u: !v) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c2 = arith.constant 2 : index
  %n = memref.dim %u, %c0 : !v
  scf.for %t = %c0 to %n step %c1 {
    %first = arith.remui %t, %c2 : index
    scf.for %i = %first to %n step %c2 {
      %old = memref.load %u[%i] : !v
      %new = arith.mulf %old, %old : f64
      memref.store %new, %u[%i] : !v
    }
  } {enzyme.enable_checkpointing = true}
  return
}

func.func @main(%u: !v, %du: !v) {
  enzyme.autodiff @alternate(%u, %du) {activity = [#dup], ret_activity = []} : (!v, !v) -> ()
  return
}
