// RUN: enzyme-opt %s --enzyme-bufferize-captures | FileCheck %s

// CHECK: %[[BUFFER:.*]] = memref.alloc
// CHECK: enzyme.write{{.*}}%arg0, %[[BUFFER]]
// CHECK: scf.for %[[I:.*]] =
// CHECK-NEXT: memref.load %[[BUFFER]][%[[I]]]
// CHECK: } {enzyme.grid}
// CHECK: memref.dealloc %[[BUFFER]]
func.func @f(%t: tensor<?xf64>, %y: memref<?xf64>, %n: index) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  scf.for %i = %c0 to %n step %c1 {
    %a = tensor.extract %t[%i] : tensor<?xf64>
    memref.store %a, %y[%i] : memref<?xf64>
  } {enzyme.grid}
  return
}
