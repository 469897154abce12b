// RUN: enzyme-opt %s --enzyme-attach-target=machine=cuda --enzyme-place-thread-buffers --Rpass \
// RUN:   --split-input-file --verify-diagnostics | FileCheck %s

// CHECK: arith.muli %arg1, %c8
// CHECK: %[[BYTES:.*]] = arith.addi %c0
// CHECK-NEXT: call @known(%arg0, %[[BYTES]], %arg1)
func.func @f.entry(%n: index, %size: index, %sizes: memref<?xindex>)
    attributes {enzyme.entry = "f"} {
  %c0 = arith.constant 0 : index
  call @known(%n, %c0, %size) : (index, index, index) -> ()
  call @ragged(%n, %c0, %sizes) : (index, index, memref<?xindex>) -> ()
  return
}
func.func private @known(index, index, index)
func.func private @ragged(index, index, memref<?xindex>)

module @device {
  // CHECK-NOT: @known_dry_run
  func.func @known(%n: index, %status: !llvm.ptr, %scratch: !llvm.ptr, %bytes: index,
      %size: index) attributes {enzyme.block_size = 128} {
    %c1 = arith.constant 1 : index
    scf.for %i = %c1 to %n step %c1 {
      %tape = memref.alloc(%size) : memref<?xf64>
      memref.dealloc %tape : memref<?xf64>
    } {enzyme.grid}
    return
  }

  // CHECK: func.func @ragged_dry_run({{.*}} enzyme.dry_run = array<i64>
  // CHECK: memref.alloc(%{{.*}}) {{{.*}}enzyme.size_only}
  // CHECK-NOT: memref.store
  // CHECK: memref.dealloc
  // CHECK: func.func @ragged(
  // CHECK: memref.store
  func.func @ragged(%n: index, %status: !llvm.ptr, %scratch: !llvm.ptr, %bytes: index,
      %sizes: memref<?xindex>) attributes {enzyme.block_size = 128} {
    %c1 = arith.constant 1 : index
    // expected-remark @below {{on a grid, after a dry run that finds the sizes of its buffers}}
    scf.for %i = %c1 to %n step %c1 {
      %size = memref.load %sizes[%i] : memref<?xindex>
      %tape = memref.alloc(%size) : memref<?xindex>
      memref.store %i, %tape[%c1] : memref<?xindex>
      memref.dealloc %tape : memref<?xindex>
    } {enzyme.grid}
    return
  }
}

// -----

// A small buffer goes in the frame, where it needs no atomics.
// CHECK-LABEL: func.func @k(
// CHECK: %[[OLD:.*]] = memref.load %alloca[]
// CHECK: %[[NEW:.*]] = arith.maxsi %[[OLD]]
// CHECK: memref.store %[[NEW]], %alloca[]
// CHECK: memref.atomic_rmw addi %[[OLD]], %arg4[]
module {
  module @device {
    func.func @k(%n: index, %status: !llvm.ptr, %scratch: !llvm.ptr, %bytes: index,
        %sum: memref<i64>, %a: i64) attributes {enzyme.block_size = 128} {
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %own = memref.alloc() : memref<i64>
      scf.for %i = %c0 to %n step %c1 {
        %old = memref.atomic_rmw maxs %a, %own[] : (i64, memref<i64>) -> i64
        // expected-remark @below {{on a grid, with an atomic update}}
        %unused = memref.atomic_rmw addi %old, %sum[] : (i64, memref<i64>) -> i64
      } {enzyme.grid}
      memref.dealloc %own : memref<i64>
      return
    }
  }
}
