// RUN: enzyme-opt %s --enzyme --split-input-file | FileCheck %s

// Only the shadow is widened.
// CHECK-LABEL: func.func @main
//       CHECK:   call @fwddiffe2square
//       CHECK: func.func private @fwddiffe2square(%[[X:.*]]: f64, %[[DX:.*]]: tensor<2xf64>) -> tensor<2xf64>
//       CHECK:   %[[WIDE:.*]] = "enzyme.broadcast"(%[[X]]) {{.*}}shape = array<i64: 2>
//       CHECK:   %[[TERM:.*]] = arith.mulf %[[DX]], %[[WIDE]] fastmath<reassoc,nsz,contract>
//       CHECK:   %[[SUM:.*]] = arith.addf %[[TERM]], %[[TERM]]
//       CHECK:   return %[[SUM]]
func.func @square(%x: f64) -> f64 {
  %y = arith.mulf %x, %x : f64
  return %y : f64
}
func.func @main(%x: f64, %dx: tensor<2xf64>) -> tensor<2xf64> {
  %r = enzyme.fwddiff @square(%x, %dx) {activity = [#enzyme<activity enzyme_dup>],
      ret_activity = [#enzyme<activity enzyme_dupnoneed>], width = 2} : (f64, tensor<2xf64>) -> tensor<2xf64>
  return %r : tensor<2xf64>
}

// -----

// An inactive value costs nothing, even one from an op with no rule, and equal requests share.
// CHECK-LABEL: func.func @twice
// CHECK-COUNT-2: call @fwddiffef(
//       CHECK: func.func private @fwddiffef(%[[X:.*]]: f64, %[[DX:.*]]: f64, %[[K:.*]]: f64) -> f64
//  CHECK-NEXT:   %[[C:.*]] = call @external(%[[K]])
//  CHECK-NEXT:   %[[DY:.*]] = arith.mulf %[[DX]], %[[C]]
//  CHECK-NEXT:   return %[[DY]]
//  CHECK-NEXT: }
//  CHECK-NEXT: }
func.func private @external(f64) -> f64
func.func @f(%x: f64, %k: f64) -> f64 {
  %c = call @external(%k) : (f64) -> f64
  %y = arith.mulf %x, %c : f64
  return %y : f64
}
func.func @twice(%x: f64, %k: f64) -> (f64, f64) {
  %a = enzyme.fwddiff @f(%x, %x, %k) {activity = [#enzyme<activity enzyme_dup>, #enzyme<activity enzyme_const>],
      ret_activity = [#enzyme<activity enzyme_dupnoneed>]} : (f64, f64, f64) -> f64
  %b = enzyme.fwddiff @f(%k, %k, %x) {activity = [#enzyme<activity enzyme_dup>, #enzyme<activity enzyme_const>],
      ret_activity = [#enzyme<activity enzyme_dupnoneed>]} : (f64, f64, f64) -> f64
  return %a, %b : f64, f64
}

// -----

// The primal stays single in loops and buffers, and a shadow buffer has its lanes innermost.
// CHECK-LABEL: func.func private @fwddiffe3f
//       CHECK:   memref.alloca() : memref<5xf64>
//       CHECK:   %[[STORAGE:.*]] = memref.alloca() {{.*}}: memref<5x3xf64>
//       CHECK:   memref.transpose %[[STORAGE]] {{.*}} to memref<3x5xf64, strided<[1, 3]>>
//       CHECK:   scf.for {{.*}} -> (f64, tensor<3xf64>)
//       CHECK:     math.sin %{{.*}} : f64
//       CHECK:     math.cos %{{.*}} : f64
//   CHECK-NOT:     scf.for
//       CHECK:     "enzyme.write"
func.func @f(%x: f64, %n: index) -> f64 {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %m = memref.alloca() : memref<5xf64>
  %r = scf.for %i = %c0 to %n step %c1 iter_args(%a = %x) -> f64 {
    %s = math.sin %a : f64
    memref.store %s, %m[%i] : memref<5xf64>
    scf.yield %s : f64
  }
  %y = memref.load %m[%c1] : memref<5xf64>
  return %y : f64
}
func.func @main(%x: f64, %dx: tensor<3xf64>, %n: index) -> (f64, tensor<3xf64>) {
  %r:2 = enzyme.fwddiff @f(%x, %dx, %n) {activity = [#enzyme<activity enzyme_dup>, #enzyme<activity enzyme_const>],
      ret_activity = [#enzyme<activity enzyme_dup>], width = 3} : (f64, tensor<3xf64>, index) -> (f64, tensor<3xf64>)
  return %r#0, %r#1 : f64, tensor<3xf64>
}

// -----

// Every float type has derivatives.
// CHECK-LABEL: func.func private @fwddiffef
//       CHECK:   math.cos %{{.*}} : f128
func.func @f(%x: f128) -> f128 {
  %y = math.sin %x : f128
  return %y : f128
}
func.func @main(%x: f128) -> f128 {
  %r = enzyme.fwddiff @f(%x, %x) {activity = [#enzyme<activity enzyme_dup>],
      ret_activity = [#enzyme<activity enzyme_dupnoneed>]} : (f128, f128) -> f128
  return %r : f128
}

// -----

// Functions whose name is taken are numbered from 0. An unsigned integer has a zero tangent.
// CHECK-LABEL: func.func @clashes
//  CHECK-NEXT:   call @fwddiffesame_0(
//  CHECK-NEXT:   call @fwddiffesame_1(
//       CHECK: func.func private @fwddiffesame_0(
//  CHECK-NEXT:   %[[ZERO:.*]] = arith.constant 0 : i8
//  CHECK-NEXT:   unrealized_conversion_cast %[[ZERO]] : i8 to ui8
func.func private @fwddiffesame()
func.func @same(%x: ui8) -> ui8 {
  return %x : ui8
}
func.func @clashes(%x: ui8) {
  %0 = enzyme.fwddiff @same(%x, %x) {activity = [#enzyme<activity enzyme_dup>],
      ret_activity = [#enzyme<activity enzyme_dupnoneed>]} : (ui8, ui8) -> ui8
  %1:2 = enzyme.fwddiff @same(%x, %x) {activity = [#enzyme<activity enzyme_dup>],
      ret_activity = [#enzyme<activity enzyme_dup>]} : (ui8, ui8) -> (ui8, ui8)
  return
}
