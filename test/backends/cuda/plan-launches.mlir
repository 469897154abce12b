// RUN: enzyme-opt %s --enzyme-plan-launches | sed 's/\\22//g' | FileCheck %s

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
    %c1 = arith.constant 1 : index
    scf.for %i = %c1 to %n step %c1 {
      memref.store %i, %y[%i] : memref<?xindex>
    } {enzyme.grid}
    return
  }
}
