// RUN: enzyme-opt %s --enzyme-drop-private-atomics --Rpass --verify-diagnostics | FileCheck %s

// CHECK: %[[OLD:.*]] = memref.load %alloca[]
// CHECK: %[[NEW:.*]] = arith.maxsi %[[OLD]]
// CHECK: memref.store %[[NEW]], %alloca[]
// CHECK: memref.atomic_rmw addi %[[OLD]], %arg4[]
func.func @k(%n: index, %status: !llvm.ptr, %scratch: !llvm.ptr, %bytes: index,
    %sum: memref<i64>, %a: i64) attributes {enzyme.block_size = 128} {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %own = memref.alloca() : memref<i64>
  scf.for %i = %c0 to %n step %c1 {
    %old = memref.atomic_rmw maxs %a, %own[] : (i64, memref<i64>) -> i64
    // expected-remark @below {{on a grid, with an atomic update}}
    %unused = memref.atomic_rmw addi %old, %sum[] : (i64, memref<i64>) -> i64
  } {enzyme.grid}
  return
}
