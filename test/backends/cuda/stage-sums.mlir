// RUN: enzyme-opt %s --enzyme-stage-sums --Rpass --verify-diagnostics | FileCheck %s

// CHECK-DAG: memref.global "private" @k_shared0 : memref<{{4|500}}xf64, 3>
// CHECK-DAG: memref.global "private" @k_shared1 : memref<{{4|500}}xf64, 3>
// CHECK-NOT: memref.global
// CHECK: %[[OWN:.*]] = memref.alloca() : memref<4xf64>
// CHECK: memref.store %{{.*}}, %[[OWN]]
// CHECK: } {enzyme.grid}
// CHECK: gpu.barrier
// CHECK: memref.atomic_rmw addf
func.func @k(%n: index, %status: !llvm.ptr, %scratch: !llvm.ptr, %bytes: index, %a: f64,
    %small: memref<4xf64> {llvm.noalias}, %medium: memref<500xf64> {llvm.noalias},
    %large: memref<5000xf64> {llvm.noalias}) attributes {enzyme.block_size = 128} {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  scf.for %i = %c0 to %n step %c1 {
    // expected-remark @below {{on a grid, with its sum staged in registers and shared memory}}
    %0 = memref.atomic_rmw addf %a, %small[%i] : (f64, memref<4xf64>) -> f64
    // expected-remark @below {{on a grid, with its sum staged in shared memory}}
    %1 = memref.atomic_rmw addf %a, %medium[%i] : (f64, memref<500xf64>) -> f64
    %2 = memref.atomic_rmw addf %a, %large[%i] : (f64, memref<5000xf64>) -> f64
  } {enzyme.grid}
  return
}
