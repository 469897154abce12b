// RUN: enzyme-opt %s --enzyme-pack-parameters | FileCheck %s

// CHECK: @k(%arg0: i64, %arg1: !llvm.ptr, %arg2: !llvm.ptr, %arg3: i64,
// CHECK-SAME: %arg4: !llvm.ptr {llvm.noalias}, %arg5: i64, %arg6: i64)
// CHECK: builtin.unrealized_conversion_cast {{.*}} to memref<?x4xf32>
// CHECK: %[[BITS:.*]] = arith.trunci %arg6 : i64 to i32
// CHECK: arith.bitcast %[[BITS]] : i32 to f32
func.func @k(%n: index, %status: !llvm.ptr, %scratch: !llvm.ptr, %bytes: index,
    %y: memref<?x4xf32> {llvm.noalias}, %a: f32) attributes {enzyme.block_size = 128} {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  scf.for %i = %c0 to %n step %c1 {
    memref.store %a, %y[%i, %c0] : memref<?x4xf32>
  } {enzyme.grid}
  return
}
