// RUN: enzyme-opt %s --enzyme-expand | FileCheck %s

!v = tensor<4xf32>
!i = tensor<i32>

// A loop that counts down has a plain tape. Its invariant, and the adjoint of that, stay outside.
// CHECK-LABEL: func.func private @diffecount_down(
// CHECK: stablehlo.exponential
// CHECK: stablehlo.while
// CHECK-NOT: stablehlo.exponential
// CHECK: stablehlo.dynamic_update_slice {{.*}} -> tensor<5x4xf32>
// CHECK-NOT: stablehlo.exponential
// CHECK: stablehlo.while
// CHECK-SAME: enzyme.unroll = 2
// CHECK-NOT: stablehlo.exponential
// CHECK: {{^ *}}return
func.func private @count_down(%x: !v) -> !v {
  %zero = stablehlo.constant dense<0> : !i
  %one = stablehlo.constant dense<1> : !i
  %five = stablehlo.constant dense<5> : !i
  %r:2 = stablehlo.while(%i = %five, %y = %x) : !i, !v attributes {enzyme.unroll = 2}
  cond {
    %more = stablehlo.compare GT, %i, %zero : (!i, !i) -> tensor<i1>
    stablehlo.return %more : tensor<i1>
  } do {
    %j = stablehlo.subtract %i, %one : !i
    %e = stablehlo.exponential %x : !v
    %z = stablehlo.multiply %y, %e : !v
    stablehlo.return %j, %z : !i, !v
  }
  return %r#1 : !v
}

// The adjoint of a marked call gets only its operand and its seed, and is marked in turn.
// CHECK-LABEL: func.func private @diffecheckpointed(
// CHECK-SAME: %[[X:.*]]: tensor<4xf32>, %[[DY:.*]]: tensor<4xf32>)
// CHECK: call @{{.*}}gradient{{.*}}(%[[X]], %[[DY]])
// CHECK-SAME: enzyme.barrier = true, enzyme.recompute = true
func.func private @checkpointed(%x: !v) -> !v {
  %y = call @layer(%x) {no_inline, enzyme.recompute = true} : (!v) -> !v
  return %y : !v
}

func.func private @layer(%x: !v) -> !v {
  %t = stablehlo.tanh %x : !v
  %y = stablehlo.sine %t : !v
  return %y : !v
}

func.func @main(%x: !v, %dy: !v) -> (!v, !v) {
  %a = enzyme.autodiff @count_down(%x, %dy) {
    activity = [#enzyme<activity enzyme_active>], ret_activity = [#enzyme<activity enzyme_activenoneed>]
  } : (!v, !v) -> !v
  %b = enzyme.autodiff @checkpointed(%x, %dy) {
    activity = [#enzyme<activity enzyme_active>], ret_activity = [#enzyme<activity enzyme_activenoneed>]
  } : (!v, !v) -> !v
  return %a, %b : !v, !v
}
