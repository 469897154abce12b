// MLIR's own passes treat enzyme ops as they would registered ones.
// RUN: enzyme-opt %s --canonicalize | FileCheck %s --check-prefix=CANON
// RUN: enzyme-opt %s --cse | FileCheck %s --check-prefix=CSE
// RUN: enzyme-opt %s --inline --symbol-dce | FileCheck %s --check-prefix=INLINE --implicit-check-not=@widen
// RUN: not enzyme-opt %s --remove-dead-values 2>&1 | FileCheck %s --check-prefix=DEAD

// INLINE: func.func private @square
func.func private @square(%x: f64) -> f64 {
  %y = arith.mulf %x, %x : f64
  return %y : f64
}

// CANON-LABEL: func.func @unused
// CANON-NEXT: %0 = enzyme.fwddiff @square(%arg0, %arg0) {activity = [#enzyme<activity enzyme_dup>], ret_activity = [#enzyme<activity enzyme_dupnoneed>]} : (f64, f64) -> f64
// CANON-NEXT: %1 = enzyme.autodiff @square(%arg0, %0) {activity = [#enzyme<activity enzyme_active>], ret_activity = [#enzyme<activity enzyme_activenoneed>]} : (f64, f64) -> f64
// CANON-NEXT: return %1
// DEAD: stock.mlir:[[@LINE+2]]:13: error: remove-dead-values cannot run until 'enzyme.fwddiff' is expanded
func.func @unused(%x: f64) -> f64 {
  %y, %dy = enzyme.fwddiff @square(%x, %x) {activity = [#enzyme<activity enzyme_dup>], ret_activity = [#enzyme<activity enzyme_dup>]} : (f64, f64) -> (f64, f64)
  %ys = "enzyme.broadcast"(%y) {shape = array<i64: 2>} : (f64) -> tensor<2xf64>
  %z, %dx = enzyme.autodiff @square(%x, %dy) {activity = [#enzyme<activity enzyme_active>], ret_activity = [#enzyme<activity enzyme_active>]} : (f64, f64) -> (f64, f64)
  return %dx : f64
}

// CSE-LABEL: func.func @repeated
// CSE-NEXT: %0 = "enzyme.broadcast"
// CSE-NEXT: return %0, %0
func.func @repeated(%x: f64) -> (tensor<2xf64>, tensor<2xf64>) {
  %a = "enzyme.broadcast"(%x) {shape = array<i64: 2>} : (f64) -> tensor<2xf64>
  %b = "enzyme.broadcast"(%x) {shape = array<i64: 2>} : (f64) -> tensor<2xf64>
  return %a, %b : tensor<2xf64>, tensor<2xf64>
}

func.func private @widen(%x: f64) -> tensor<2xf64> {
  %xs = "enzyme.broadcast"(%x) {shape = array<i64: 2>} : (f64) -> tensor<2xf64>
  return %xs : tensor<2xf64>
}

func.func private @frozen(%x: f64) -> f64 attributes {enzyme_inactive} {
  %y = enzyme.ignore_derivatives %x : f64 -> f64
  return %y : f64
}

// INLINE-LABEL: func.func @calls
// INLINE-NEXT: call @frozen
// INLINE-NEXT: enzyme.fwddiff_region
// INLINE-NEXT: ^bb0
// INLINE-NEXT: arith.mulf
// INLINE: "enzyme.broadcast"
func.func @calls(%x: f64) -> tensor<2xf64> {
  %y = call @frozen(%x) : (f64) -> f64
  %dy = enzyme.fwddiff_region(%y, %x) {
  ^bb0(%a: f64):
    %b = func.call @square(%a) : (f64) -> f64
    enzyme.yield %b : f64
  } attributes {activity = [#enzyme<activity enzyme_dup>], ret_activity = [#enzyme<activity enzyme_dupnoneed>]} : (f64, f64) -> f64
  %ys = call @widen(%dy) : (f64) -> tensor<2xf64>
  return %ys : tensor<2xf64>
}
