// RUN: enzyme-opt %s --outline-enzyme-regions | FileCheck %s --check-prefix=OUTLINE
// RUN: enzyme-opt %s --hoist-enzyme-regions | FileCheck %s --check-prefix=HOIST
// RUN: enzyme-opt %s --outline-enzyme-regions --inline-enzyme-regions --symbol-dce | FileCheck %s --check-prefix=BACK
// RUN: enzyme-opt %s --enzyme-expand | FileCheck %s --check-prefix=EXPAND --implicit-check-not='enzyme.'

// OUTLINE-LABEL: func.func @main
// OUTLINE: enzyme.autodiff @main_to_diff0(%arg0, %arg1, %arg2, %arg0) {activity = [#enzyme<activity enzyme_active>, #enzyme<activity enzyme_const>, #enzyme<activity enzyme_const>], ret_activity = [#enzyme<activity enzyme_activenoneed>], strong_zero = true} : (f64, f64, memref<f64>, f64) -> f64
// OUTLINE: enzyme.fwddiff @main_to_fwddiff1(%0, %arg0) {activity = [#enzyme<activity enzyme_dup>], ret_activity = [#enzyme<activity enzyme_dupnoneed>]}
// OUTLINE-DAG: func.func private @main_to_diff0(%arg0: f64, %arg1: f64, %arg2: memref<f64>) -> f64
// OUTLINE-DAG: func.func private @main_to_fwddiff1(%arg0: f64) -> f64

// HOIST: math.exp
// HOIST-NEXT: enzyme.autodiff_region
// HOIST-NEXT: ^bb0
// HOIST-NEXT: memref.load
// HOIST-NEXT: arith.mulf

// BACK: enzyme.autodiff_region(%arg0, %arg1, %arg2, %arg0) {
// BACK: enzyme.yield
// BACK-NEXT: fn = "main_to_diff0"
// BACK: enzyme.fwddiff_region
// BACK-NOT: func.func

// EXPAND: call @diffemain_to_diff0
// EXPAND: call @fwddiffemain_to_fwddiff1
func.func @main(%x: f64, %k: f64, %m: memref<f64>) -> f64 {
  %dx = enzyme.autodiff_region(%x, %x) {
  ^bb0(%a: f64):
    %e = math.exp %k : f64
    %l = memref.load %m[] : memref<f64>
    %b = arith.mulf %a, %e : f64
    %c = arith.mulf %b, %l : f64
    enzyme.yield %c : f64
  } attributes {activity = [#enzyme<activity enzyme_active>], ret_activity = [#enzyme<activity enzyme_activenoneed>], strong_zero = true} : (f64, f64) -> f64
  %dy = enzyme.fwddiff_region(%dx, %x) {
  ^bb0(%a: f64):
    %b = math.sin %a : f64
    enzyme.yield %b : f64
  } attributes {activity = [#enzyme<activity enzyme_dup>], ret_activity = [#enzyme<activity enzyme_dupnoneed>]} : (f64, f64) -> f64
  return %dy : f64
}
