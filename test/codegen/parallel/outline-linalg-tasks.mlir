// RUN: enzyme-opt %s --enzyme-outline-linalg-tasks --Rpass --verify-diagnostics | FileCheck %s

#rows = {
  indexing_maps = [affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (i)>],
  iterator_types = ["parallel", "reduction"]
}

// CHECK-LABEL: func.func @large(
// CHECK-NOT: linalg.generic
// CHECK: call @enzyme.task
func.func @large(%x: memref<999x999xf64>, %y: memref<999xf64>) {
  // expected-remark @below {{threaded linalg op}}
  linalg.generic #rows ins(%x : memref<999x999xf64>) outs(%y : memref<999xf64>) {
  ^bb0(%a: f64, %sum: f64):
    %more = arith.addf %sum, %a : f64
    linalg.yield %more : f64
  }
  return
}

// CHECK-LABEL: func.func @tensors(
// CHECK: linalg.generic
func.func @tensors(%x: tensor<999x999xf64>, %y: tensor<999xf64>) -> tensor<999xf64> {
  // expected-remark @+1 {{not threaded: its body has effects, or it takes tensors}}
  %r = linalg.generic #rows ins(%x : tensor<999x999xf64>) outs(%y : tensor<999xf64>) {
  ^bb0(%a: f64, %old: f64):
    linalg.yield %a : f64
  } -> tensor<999xf64>
  return %r : tensor<999xf64>
}

// CHECK-LABEL: func.func private @enzyme.task
// CHECK: scf.for %[[START:.*]] =
// CHECK: memref.subview %{{.*}}[%[[START]], 0] [%[[SIZE:.*]], 999]
// CHECK: memref.subview %{{.*}}[%[[START]]] [%[[SIZE]]]
// CHECK: linalg.generic
