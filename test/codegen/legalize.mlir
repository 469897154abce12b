// RUN: enzyme-opt %s --enzyme-legalize --split-input-file --verify-diagnostics | FileCheck %s

// CHECK-LABEL: func.func @control(
// CHECK: scf.if
// CHECK: scf.for
// CHECK-NOT: {{affine|scf.parallel|cf.br}}
func.func @control(%c: i1, %x: memref<8xf64>, %v: f64) {
  cf.cond_br %c, ^fill, ^end
^fill:
  affine.parallel (%i) = (0) to (8) {
    affine.store %v, %x[%i] : memref<8xf64>
  }
  cf.br ^end
^end:
  return
}

// CHECK-LABEL: func.func @tensors(
// CHECK: "enzyme.read"(%arg0)
// CHECK: linalg.generic
// CHECK: math.exp
// CHECK-NOT: {{linalg.softmax|enzyme}}
func.func @tensors(%x: memref<8xf64>) -> tensor<8xf64> {
  %t = bufferization.to_tensor %x : memref<8xf64> to tensor<8xf64>
  %y = linalg.softmax dimension(0) ins(%t : tensor<8xf64>) outs(%t : tensor<8xf64>) -> tensor<8xf64>
  return %y : tensor<8xf64>
}

// CHECK-LABEL: func.func @extent(
// CHECK: %[[ROWS:.*]] = memref.dim %arg0, %c0
// CHECK: arith.select %{{.*}}, %c5, %[[ROWS]]
func.func @extent(%x: memref<?x5xf64>, %axis: index) -> index {
  %n = memref.dim %x, %axis : memref<?x5xf64>
  return %n : index
}

// -----

// expected-error @+1 {{compiled code needs a strided layout}}
func.func @tiled(%x: memref<8xf64, affine_map<(i) -> (i floordiv 2, i mod 2)>>) {
  return
}
