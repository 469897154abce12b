// RUN: enzyme-opt %s --convert-elementwise-to-linalg --linalg-generalize-named-ops --enzyme-compute-in-place | FileCheck %s

!v = tensor<?xf64>
!m = tensor<?x?xf32>

// CHECK-LABEL: @chain(
// CHECK: %[[A:.*]] = linalg.generic
// CHECK: linalg.generic {{.*}} ins(%arg1, %[[A]] : {{.*}}) outs(%[[A]] :
func.func @chain(%x: !v, %y: !v) -> !v {
  %a = math.exp %x : !v
  %b = arith.mulf %y, %a : !v
  return %b : !v
}

// CHECK-LABEL: @activation(
// CHECK: %[[PRODUCT:.*]] = linalg.generic
// CHECK: linalg.generic {{.*}} outs(%[[PRODUCT]] :
func.func @activation(%a: !m, %b: !m, %bias: !m, %out: !m) -> !m {
  %product = linalg.matmul ins(%a, %b : !m, !m) outs(%bias : !m) -> !m
  %r = linalg.tanh ins(%product : !m) outs(%out : !m) -> !m
  return %r : !m
}

// CHECK-LABEL: @after_a_sum(
// CHECK: %[[A:.*]] = linalg.generic
// CHECK: linalg.generic {{.*}} outs(%arg1 :
// CHECK: linalg.generic {{.*}} outs(%[[A]] :
func.func @after_a_sum(%x: !v, %zero: tensor<f64>, %out: !v) -> (tensor<f64>, !v) {
  %a = math.absf %x : !v
  %sum = linalg.reduce { arith.addf } ins(%a : !v) outs(%zero : tensor<f64>) dimensions = [0]
  %r = linalg.sqrt ins(%a : !v) outs(%out : !v) -> !v
  return %sum, %r : tensor<f64>, !v
}

// CHECK-LABEL: @still_needed(
// CHECK: linalg.generic
// CHECK: linalg.generic {{.*}} outs(%arg1 :
func.func @still_needed(%x: !v, %out: !v) -> (!v, !v) {
  %a = math.exp %x : !v
  %r = linalg.sqrt ins(%a : !v) outs(%out : !v) -> !v
  return %a, %r : !v, !v
}
