// RUN: enzyme-opt %s --enzyme --split-input-file | FileCheck %s --implicit-check-not=enzyme.lane_by_lane

// The adjoint of a product is two products. Neither takes more than it multiplies, and the primal
// product, whose result is not asked for, is gone.
// CHECK-LABEL: func.func private @diffeproduct
// CHECK-SAME: (%[[A:[a-z0-9]+]]: tensor<2x3xf64>, %[[B:[a-z0-9]+]]: tensor<3x4xf64>, %[[SEED:[a-z0-9]+]]: tensor<2x4xf64>)
// CHECK-NOT: linalg.generic
// CHECK: linalg.generic {{.*}} ["parallel", "reduction", "parallel"]} ins(%[[SEED]], %[[B]] :
// CHECK-NEXT: ^bb0
// CHECK-NEXT: arith.mulf
// CHECK-NEXT: arith.addf
// CHECK-NEXT: linalg.yield
// CHECK-NOT: linalg.generic
// CHECK: linalg.generic {{.*}} ["reduction", "parallel", "parallel"]} ins(%[[SEED]], %[[A]] :
// CHECK-NOT: linalg.generic
// CHECK: return
func.func @product(%a: tensor<2x3xf64>, %b: tensor<3x4xf64>) -> tensor<2x4xf64> {
  %zero = arith.constant dense<0.0> : tensor<2x4xf64>
  %c = linalg.matmul ins(%a, %b : tensor<2x3xf64>, tensor<3x4xf64>) outs(%zero : tensor<2x4xf64>) -> tensor<2x4xf64>
  return %c : tensor<2x4xf64>
}

func.func @main(%a: tensor<2x3xf64>, %b: tensor<3x4xf64>, %seed: tensor<2x4xf64>) -> (tensor<2x3xf64>, tensor<3x4xf64>) {
  %d:2 = enzyme.autodiff @product(%a, %b, %seed) {activity = [#enzyme<activity enzyme_active>, #enzyme<activity enzyme_active>], ret_activity = [#enzyme<activity enzyme_activenoneed>]} : (tensor<2x3xf64>, tensor<3x4xf64>, tensor<2x4xf64>) -> (tensor<2x3xf64>, tensor<3x4xf64>)
  return %d#0, %d#1 : tensor<2x3xf64>, tensor<3x4xf64>
}

// -----

// At width 5 the exponential is taken once, and the tangents read it.
// CHECK-LABEL: func.func private @fwddiffe5grow
// CHECK: %[[Y:.*]] = linalg.generic {{.*}} ins(%{{.*}} : tensor<3xf64>)
// CHECK: math.exp
// CHECK: linalg.generic {{.*}} ins(%{{.*}}, %[[Y]] : tensor<5x3xf64>, tensor<3xf64>)
// CHECK-NOT: math.exp
// CHECK: return
func.func @grow(%x: tensor<3xf64>) -> tensor<3xf64> {
  %y = linalg.exp ins(%x : tensor<3xf64>) outs(%x : tensor<3xf64>) -> tensor<3xf64>
  return %y : tensor<3xf64>
}

func.func @main(%x: tensor<3xf64>, %dx: tensor<5x3xf64>) -> tensor<5x3xf64> {
  %dy = enzyme.fwddiff @grow(%x, %dx) {activity = [#enzyme<activity enzyme_dup>], ret_activity = [#enzyme<activity enzyme_dupnoneed>], width = 5} : (tensor<3xf64>, tensor<5x3xf64>) -> tensor<5x3xf64>
  return %dy : tensor<5x3xf64>
}

// -----

// The adjoint of an extract updates one element of the tensor that the loop carries.
// CHECK-LABEL: func.func private @diffesum
// CHECK: scf.for {{.*}} iter_args(%[[TOTAL:[a-z0-9]+]] =
// CHECK: %[[OLD:.*]] = tensor.extract %[[TOTAL]][%[[I:.*]]]
// CHECK-NEXT: %[[NEW:.*]] = arith.addf %[[OLD]],
// CHECK-NEXT: tensor.insert %[[NEW]] into %[[TOTAL]][%[[I]]]
// CHECK-NEXT: scf.yield
func.func @sum(%x: tensor<?xf64>, %n: index) -> f64 {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %zero = arith.constant 0.0 : f64
  %total = scf.for %i = %c0 to %n step %c1 iter_args(%s = %zero) -> f64 {
    %a = tensor.extract %x[%i] : tensor<?xf64>
    %next = arith.addf %s, %a : f64
    scf.yield %next : f64
  }
  return %total : f64
}

func.func @main(%x: tensor<?xf64>, %n: index, %seed: f64) -> tensor<?xf64> {
  %dx = enzyme.autodiff @sum(%x, %n, %seed) {activity = [#enzyme<activity enzyme_active>, #enzyme<activity enzyme_const>], ret_activity = [#enzyme<activity enzyme_activenoneed>]} : (tensor<?xf64>, index, f64) -> tensor<?xf64>
  return %dx : tensor<?xf64>
}
