// RUN: enzyme-opt %s --enzyme-expand-requests --inline --enzyme-legalize --enzyme-elementwise-to-linalg --enzyme-share-terms | FileCheck %s

!v = tensor<?xf64>
!m = tensor<300x400xf32>

// CHECK-LABEL: func.func @softmax(
// CHECK: math.exp
// CHECK-NOT: math.exp
func.func @softmax(%x: !v, %zero: tensor<f64>, %out: !v) -> !v {
  %sum = linalg.reduce ins(%x : !v) outs(%zero : tensor<f64>) dimensions = [0]
    (%element: f64, %partial: f64) {
      %e = math.exp %element : f64
      %next = arith.addf %partial, %e : f64
      linalg.yield %next : f64
    }
  %total = tensor.extract %sum[] : tensor<f64>
  %r = linalg.map ins(%x : !v) outs(%out : !v) (%element: f64, %_: f64) {
    %e = math.exp %element : f64
    %share = arith.divf %e, %total : f64
    linalg.yield %share : f64
  }
  return %r : !v
}

// CHECK-LABEL: func.func @sums_of_rows_and_columns(
// CHECK: math.log1p
// CHECK-NOT: math.log1p
func.func @sums_of_rows_and_columns(%x: !m, %rows: tensor<300xf32>, %columns: tensor<400xf32>)
    -> (tensor<300xf32>, tensor<400xf32>) {
  %r = linalg.reduce ins(%x : !m) outs(%rows : tensor<300xf32>) dimensions = [1]
    (%element: f32, %partial: f32) {
      %term = math.log1p %element : f32
      %next = arith.addf %partial, %term : f32
      linalg.yield %next : f32
    }
  %c = linalg.reduce ins(%x : !m) outs(%columns : tensor<400xf32>) dimensions = [0]
    (%element: f32, %partial: f32) {
      %term = math.log1p %element : f32
      %next = arith.addf %partial, %term : f32
      linalg.yield %next : f32
    }
  return %r, %c : tensor<300xf32>, tensor<400xf32>
}

func.func private @gated(%x: !v, %y: !v) -> !v {
  %r = linalg.map ins(%x, %y : !v, !v) outs(%x : !v) (%a: f64, %b: f64, %_: f64) {
    %gate = math.erf %a : f64
    %product = arith.mulf %gate, %b : f64
    linalg.yield %product : f64
  }
  return %r : !v
}

// CHECK-LABEL: func.func @value_and_gradient(
// CHECK: math.erf
// CHECK-NOT: math.erf
func.func @value_and_gradient(%x: !v, %y: !v, %seed: !v) -> (!v, !v) {
  %r:2 = enzyme.autodiff @gated(%x, %y, %seed) {
    activity = [#enzyme<activity enzyme_const>, #enzyme<activity enzyme_active>],
    ret_activity = [#enzyme<activity enzyme_active>]
  } : (!v, !v, !v) -> (!v, !v)
  return %r#0, %r#1 : !v, !v
}

// CHECK-LABEL: func.func @different_inputs(
// CHECK-COUNT-2: math.exp
func.func @different_inputs(%x: !v, %y: !v) -> (!v, !v) {
  %a = math.exp %x : !v
  %b = math.exp %y : !v
  return %a, %b : !v, !v
}
