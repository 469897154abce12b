// RUN: enzyme-opt %s --enzyme-plan-launches --split-input-file | sed 's/\\22//g' | FileCheck %s
// RUN: sed 's/= gpu.block_dim x$/= arith.constant 1 : index/' %s | not enzyme-opt --enzyme-plan-launches --split-input-file 2>&1 | FileCheck %s --check-prefix=SERIAL
// RUN: echo 'func.func @f() { return }' | not enzyme-opt --enzyme-plan-launches 2>&1 | FileCheck %s --check-prefix=PLAIN

// SERIAL: error: this loop has not passed --enzyme-distribute-grids
// PLAIN: error: this function has not passed --enzyme-make-entries

// CHECK: enzyme.launch_plan = "{routines: [{name: fill,
// CHECK-SAME: written: [0], inputs: {{\[\[}}r0, r1, r2]],
// CHECK-SAME: {step: launch, kernel: k, trips: r1, threads: 128, trips_per_block: 128,
// CHECK-SAME: arguments: [r0, r1], scratch: 0, reports: false, counter: null, updated: []}
// CHECK-NEXT: func.func @k(
// CHECK-NOT: func.func
func.func @fill.entry(%y: memref<?xindex>) attributes {
    enzyme.entry = "fill", enzyme.signature = (memref<?xindex>) -> (), enzyme.written = array<i64: 0>
} {
  %c0 = arith.constant 0 : index
  %n = memref.dim %y, %c0 : memref<?xindex>
  call @k(%n, %c0, %y) : (index, index, memref<?xindex>) -> ()
  return
}
func.func private @k(index, index, memref<?xindex>)

module @device {
  func.func @k(%n: index, %status: !llvm.ptr, %scratch: !llvm.ptr, %bytes: index,
      %y: memref<?xindex>) attributes {enzyme.block_size = 128} {
    %first = gpu.thread_id x
    %threads = gpu.block_dim x
    scf.for %i = %first to %n step %threads {
      memref.store %i, %y[%i] : memref<?xindex>
    } {enzyme.grid}
    return
  }
}

// -----

// CHECK: checks: [{message: why, position: [{{.*}}plan-launches.mlir{{.*}}, [[@LINE+15]], 9]}]
// CHECK: %[[OK:.*]] = arith.trunci %arg4 : i64 to i1
// CHECK: scf.if %[[OK]] {
// CHECK-NEXT: } else {
// CHECK: llvm.getelementptr %arg1
// CHECK: memref.atomic_rmw maxs
// CHECK-NEXT: call @enzyme_return()
// CHECK-NOT: cf.assert
module {
  module @device {
    func.func @k(%n: index, %status: !llvm.ptr, %scratch: !llvm.ptr, %bytes: index, %ok: i1)
        attributes {enzyme.block_size = 128} {
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      scf.for %i = %c0 to %n step %c1 {
        cf.assert %ok, "why"
      } {enzyme.grid}
      return
    }
  }
}

// -----

// CHECK: @k(%arg0: i64, %arg1: !llvm.ptr, %arg2: !llvm.ptr, %arg3: i64,
// CHECK-SAME: %arg4: !llvm.ptr {llvm.noalias}, %arg5: i64, %arg6: i64)
// CHECK: builtin.unrealized_conversion_cast {{.*}} to memref<?x4xf32>
// CHECK: %[[BITS:.*]] = arith.trunci %arg6 : i64 to i32
// CHECK: arith.bitcast %[[BITS]] : i32 to f32
module {
  module @device {
    func.func @k(%n: index, %status: !llvm.ptr, %scratch: !llvm.ptr, %bytes: index,
        %y: memref<?x4xf32> {llvm.noalias}, %a: f32) attributes {enzyme.block_size = 128} {
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      scf.for %i = %c0 to %n step %c1 {
        memref.store %a, %y[%i, %c0] : memref<?x4xf32>
      } {enzyme.grid}
      return
    }
  }
}
