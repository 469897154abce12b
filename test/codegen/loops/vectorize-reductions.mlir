// RUN: enzyme-opt %s --enzyme-attach-target='vector-bits=128 registers=16' --linalg-generalize-named-ops --enzyme-schedule-linalg --Rpass --verify-diagnostics | FileCheck %s

!v = memref<?xf64>

// CHECK-LABEL: @maximum(
// CHECK: arith.maximumf {{.*}} : vector<8xf64>
// CHECK: vector.reduction <maximumf>
// CHECK: arith.maximumf {{.*}} : f64
func.func @maximum(%x: !v, %m: memref<f64>) {
  // expected-remark @+1 {{vectorized 8 iterations at a time}}
  linalg.reduce { arith.maximumf } ins(%x : !v) outs(%m : memref<f64>) dimensions = [0]
  return
}

// CHECK-LABEL: @strict_sum(
// CHECK: linalg.generic
func.func @strict_sum(%x: !v, %s: memref<f64>) {
  linalg.dot ins(%x, %x : !v, !v) outs(%s : memref<f64>)
  return
}

// CHECK-LABEL: @costly_terms(
// CHECK: math.log {{.*}} : vector<16xf32>
// CHECK: vector.reduction <add>, %{{.*}}, %{{[^ ]*}} : vector<16xf32>
func.func @costly_terms(%x: memref<?xf32>, %s: memref<f32>) {
  // expected-remark @+1 {{vectorized 16 iterations at a time, with the terms taken in order}}
  linalg.reduce ins(%x : memref<?xf32>) outs(%s : memref<f32>) dimensions = [0]
    (%element: f32, %total: f32) {
      %term = math.log %element : f32
      %next = arith.subf %total, %term : f32
      linalg.yield %next : f32
    }
  return
}

// CHECK-LABEL: @search(
// CHECK: %[[CHANGES:.*]] = vector.reduction <or>
// CHECK: scf.if %[[CHANGES]]
// CHECK: scf.for
// CHECK: arith.select {{.*}} : f64
func.func @search(%x: !v, %m: memref<f64>) {
  // expected-remark @+1 {{vectorized 8 iterations at a time}}
  linalg.reduce ins(%x : !v) outs(%m : memref<f64>) dimensions = [0] (%element: f64, %best: f64) {
    %wins = arith.cmpf ogt, %element, %best : f64
    %next = arith.select %wins, %element, %best : f64
    linalg.yield %next : f64
  }
  return
}
