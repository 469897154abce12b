// RUN: enzyme-opt %s --enzyme-lower-warp-copies | FileCheck %s --implicit-check-not=memref.copy

// Rows of 2 elements lie 3 apart in the tile.
// CHECK: memref.global "private" @k_shared0 : memref<3072xi8, 3>
// CHECK: %[[TILE:.*]] = memref.view {{.*}} to memref<32x3xf64>
// CHECK: nvvm.bar.warp.sync
// CHECK: memref.store %{{.*}}, %[[TILE]]
// CHECK: nvvm.bar.warp.sync
// CHECK-COUNT-2: memref.load %[[TILE]]
// CHECK: nvvm.bar.warp.sync
func.func @k(%n: index, %status: !llvm.ptr, %scratch: !llvm.ptr, %bytes: index,
    %x: memref<?x2xf64>) attributes {enzyme.block_size = 128} {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %own = memref.alloca() : memref<2xf64>
  scf.for %i = %c0 to %n step %c1 {
    %row = memref.subview %x[%i, 0] [1, 2] [1, 1]
        : memref<?x2xf64> to memref<2xf64, strided<[1], offset: ?>>
    memref.copy %row, %own {enzyme.copy_in}
        : memref<2xf64, strided<[1], offset: ?>> to memref<2xf64>
  } {enzyme.grid}
  return
}
