// RUN: enzyme-opt %s --enzyme-return-buffers | FileCheck %s

// CHECK: func.func @f.entry({{.*}}) -> (memref<f64>, memref<?xf64>)
// CHECK: %[[NUMBER:.*]] = memref.alloc() : memref<f64>
// CHECK: memref.store %arg0, %[[NUMBER]][]
// CHECK: %[[COPY:.*]] = memref.alloc(
// CHECK: memref.copy %arg1, %[[COPY]]
// CHECK: return %[[NUMBER]], %[[COPY]]
func.func @f.entry(%a: f64, %x: memref<?xf64>) -> (f64, memref<?xf64>)
    attributes {enzyme.entry = "f"} {
  return %a, %x : f64, memref<?xf64>
}
