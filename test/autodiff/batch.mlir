// RUN: enzyme-opt %s --enzyme-batch --split-input-file | FileCheck %s

// What no element changes stays single, a uniform loop stays one loop, and a harmless branch
// becomes a select.
// CHECK-LABEL: func.func private @batched_f(%{{.*}}: f64, %{{.*}}: tensor<2x3xf64>, %{{.*}}: index) -> tensor<2x3xf64>
//       CHECK:   math.exp %{{.*}} : f64
//       CHECK:   scf.for {{.*}} -> (tensor<2x3xf64>)
//       CHECK:     arith.select %{{.*}} : tensor<2x3xi1>, tensor<2x3xf64>
//   CHECK-NOT:   lane_by_lane
func.func @f(%k: f64, %x: f64, %n: index) -> f64 {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %e = math.exp %k : f64
  %r = scf.for %i = %c0 to %n step %c1 iter_args(%a = %x) -> f64 {
    %small = arith.cmpf olt, %a, %e : f64
    %b = scf.if %small -> f64 {
      %s = math.sin %a : f64
      scf.yield %s : f64
    } else {
      scf.yield %x : f64
    }
    scf.yield %b : f64
  }
  return %r : f64
}
func.func @main(%k: f64, %x: tensor<2x3xf64>, %n: index) -> tensor<2x3xf64> {
  %r = enzyme.batch @f(%k, %x, %n) {batch_shape = array<i64: 2, 3>} : (f64, tensor<2x3xf64>, index) -> tensor<2x3xf64>
  return %r : tensor<2x3xf64>
}

// -----

// The fallback goes around the one op that needs it.
// CHECK-LABEL: func.func private @batched_f
//       CHECK:   math.sin %{{.*}} : tensor<4xf64>
//       CHECK:   scf.for
//       CHECK:     scf.if
//       CHECK:       memref.store
//       CHECK:   } {enzyme.lane_by_lane}
//       CHECK:   math.cos %{{.*}} : tensor<4xf64>
func.func @f(%x: f64, %m: memref<f64>) -> f64 {
  %s = math.sin %x : f64
  %small = arith.cmpf olt, %s, %x : f64
  scf.if %small {
    memref.store %s, %m[] : memref<f64>
  }
  %c = math.cos %s : f64
  return %c : f64
}
func.func @main(%x: tensor<4xf64>, %m: memref<4xf64>) -> tensor<4xf64> {
  %r = enzyme.batch @f(%x, %m) {batch_shape = array<i64: 4>} : (tensor<4xf64>, memref<4xf64>) -> tensor<4xf64>
  return %r : tensor<4xf64>
}

// -----

// A batch of rank 0 has one element, and holds a scalar in a tensor.
// CHECK-LABEL: func.func private @batched_one(%{{.*}}: tensor<f64>) -> tensor<f64>
//  CHECK-NEXT:   tensor.extract
//  CHECK-NEXT:   math.sin %{{.*}} : f64
//  CHECK-NEXT:   tensor.from_elements
func.func @one(%x: f64) -> f64 {
  %y = math.sin %x : f64
  return %y : f64
}
func.func @main(%x: tensor<f64>) -> tensor<f64> {
  %y = enzyme.batch @one(%x) {batch_shape = array<i64>} : (tensor<f64>) -> tensor<f64>
  return %y : tensor<f64>
}
