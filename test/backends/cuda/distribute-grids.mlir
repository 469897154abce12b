// RUN: enzyme-opt %s --enzyme-distribute-grids --Rpass --split-input-file --verify-diagnostics \
// RUN:   | FileCheck %s

// CHECK-LABEL: @by_thread
// CHECK: %[[FIRST:.*]] = arith.addi %{{.*}}, %thread_id_x
// CHECK: %[[ALL:.*]] = arith.muli %grid_dim_x, %block_dim_x
// CHECK: scf.for %{{.*}} = %[[FIRST]] to %arg0 step %[[ALL]]
func.func @by_thread(%n: index, %status: !llvm.ptr, %scratch: !llvm.ptr, %bytes: index)
    attributes {enzyme.block_size = 128} {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  // expected-remark @below {{on a grid of 128 threads per block}}
  scf.for %i = %c0 to %n step %c1 {
  } {enzyme.grid}
  return
}

// CHECK: memref.global "private" @by_block_shared0 : memref<40xindex, 3>
// CHECK-LABEL: @by_block({{.*}} {enzyme.block_size = 64
// CHECK: scf.for %{{.*}} = %block_id_x to %arg0 step %grid_dim_x
// CHECK: scf.for %{{.*}} = %thread_id_x to %c40 step %block_dim_x
// CHECK: gpu.barrier
func.func @by_block(%n: index, %status: !llvm.ptr, %scratch: !llvm.ptr, %bytes: index)
    attributes {enzyme.block_size = 128} {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c40 = arith.constant 40 : index
  // expected-remark @below {{on a grid of 64 threads per block}}
  scf.for %i = %c0 to %n step %c1 {
    %tile = memref.alloca() : memref<40xindex>
    scf.for %j = %c0 to %c40 step %c1 {
      memref.store %j, %tile[%j] : memref<40xindex>
    } {enzyme.threads}
  } {enzyme.grid, enzyme.blocks}
  return
}

// -----

// expected-error @below {{this is not a kernel as --enzyme-outline-kernels makes them}}
func.func @without_a_loop() attributes {enzyme.block_size = 128} {
  return
}
