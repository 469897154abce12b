// RUN: enzyme-opt %s --enzyme-outline-grids | FileCheck %s

// CHECK-LABEL: func.func @f
// CHECK-NOT: scf.for
// CHECK: call @iteration(%arg2, %arg1, %arg0)
// CHECK: func.func private @iteration(%[[I:.*]]: index, %[[A:.*]]: f64, %[[Y:.*]]: memref<?xf64>)
// CHECK-SAME: {enzyme.grid}
// CHECK-NEXT: memref.store %[[A]], %[[Y]][%[[I]]]
func.func @f(%y: memref<?xf64>, %a: f64, %n: index) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  scf.for %i = %c0 to %n step %c1 {
    memref.store %a, %y[%i] : memref<?xf64>
  } {enzyme.grid}
  return
}
