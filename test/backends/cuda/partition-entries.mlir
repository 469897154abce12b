// RUN: enzyme-opt %s --enzyme-partition-entries | FileCheck %s

// The host adds the integers. One thread takes the exponential, and leaves it in device memory.
// CHECK: %[[SLOT:.*]] = memref.alloc() : memref<f64>
// CHECK: %[[N:.*]] = arith.addi
// CHECK: scf.for
// CHECK-NEXT: memref.load
// CHECK-NEXT: %[[B:.*]] = math.exp
// CHECK-NEXT: memref.store %[[B]], %[[SLOT]][]
// CHECK-NEXT: } {enzyme.grid, enzyme.serial}
// CHECK: scf.for %{{.*}} to %[[N]]
// CHECK-NEXT: memref.load %[[SLOT]][]
// CHECK: } {enzyme.grid}
func.func @f.entry(%y: memref<?xf64>, %m: index) attributes {enzyme.entry = "f"} {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %a = memref.load %y[%m] : memref<?xf64>
  %b = math.exp %a : f64
  %n = arith.addi %m, %c1 : index
  scf.for %i = %c0 to %n step %c1 {
    memref.store %b, %y[%i] : memref<?xf64>
  } {enzyme.grid}
  return
}
