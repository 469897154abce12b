// RUN: enzyme-opt %s --enzyme-bufferize | FileCheck %s

// CHECK-LABEL: @temporary(%arg0: memref<?xf64>,
// CHECK: %[[M:.*]] = memref.alloc(%arg1)
// CHECK: ins(%arg0 : memref<?xf64>) outs(%[[M]] :
// CHECK: memref.load %[[M]]
// CHECK-NEXT: memref.dealloc %[[M]]
func.func @temporary(%x: tensor<?xf64>, %n: index, %i: index) -> f64 {
  %empty = tensor.empty(%n) : tensor<?xf64>
  %t = linalg.exp ins(%x : tensor<?xf64>) outs(%empty : tensor<?xf64>) -> tensor<?xf64>
  %element = tensor.extract %t[%i] : tensor<?xf64>
  return %element : f64
}

// The program's own buffers are neither freed nor copied for it.
// CHECK-LABEL: @own(
// CHECK: memref.alloc
// CHECK-NOT: {{memref.alloc|memref.dealloc|memref.copy|clone}}
// CHECK: return %arg0 : memref<?xf64>
func.func @own(%m: memref<?xf64>) -> memref<?xf64> {
  %kept = memref.alloc() : memref<4xf64>
  func.call @keep(%kept) : (memref<4xf64>) -> ()
  return %m : memref<?xf64>
}

// CHECK-LABEL: func.func private @keep(
func.func private @keep(memref<4xf64>)

// CHECK-LABEL: @read_then_changed(
// CHECK: memref.copy %arg0
// CHECK: memref.store
func.func @read_then_changed(%m: memref<?xf64>, %x: f64, %i: index, %j: index) -> f64 {
  %t = "enzyme.read"(%m) : (memref<?xf64>) -> tensor<?xf64>
  memref.store %x, %m[%i] : memref<?xf64>
  %element = tensor.extract %t[%j] : tensor<?xf64>
  return %element : f64
}

// CHECK-LABEL: @read_and_left(
// CHECK-NOT: memref.copy
// CHECK: memref.load %arg0
func.func @read_and_left(%m: memref<?xf64>, %i: index) -> f64 {
  %t = "enzyme.read"(%m) : (memref<?xf64>) -> tensor<?xf64>
  %element = tensor.extract %t[%i] : tensor<?xf64>
  return %element : f64
}
