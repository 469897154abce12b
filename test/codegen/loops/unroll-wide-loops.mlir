// RUN: enzyme-opt %s --enzyme-attach-target='vector-bits=256' --enzyme-unroll-wide-loops | FileCheck %s

// CHECK: loop_unroll<full = true>
// CHECK-LABEL: @stores(
func.func @stores(%m: memref<?xf64>, %wide: vector<8xf64>, %narrow: vector<4xf64>, %n: index) {
  %c0 = arith.constant 0 : index
  %c8 = arith.constant 8 : index
  %c64 = arith.constant 64 : index
  // CHECK: } {loop_annotation = #{{.*}}}
  scf.for %i = %c0 to %c64 step %c8 {
    vector.store %wide, %m[%i] : memref<?xf64>, vector<8xf64>
    vector.store %wide, %m[%n] : memref<?xf64>, vector<8xf64>
  }
  // CHECK-NOT: loop_annotation
  scf.for %i = %c0 to %c64 step %c8 {
    vector.store %narrow, %m[%i] : memref<?xf64>, vector<4xf64>
    vector.store %narrow, %m[%n] : memref<?xf64>, vector<4xf64>
  }
  scf.for %i = %c0 to %n step %c8 {
    vector.store %wide, %m[%i] : memref<?xf64>, vector<8xf64>
    vector.store %wide, %m[%n] : memref<?xf64>, vector<8xf64>
  }
  return
}
