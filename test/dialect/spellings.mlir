// Every spelling of a request prints as the classic one, which reads back the same.
// RUN: enzyme-opt %s | FileCheck %s
// RUN: enzyme-opt %s | enzyme-opt | FileCheck %s
// RUN: enzyme-opt %s --mlir-print-op-generic | enzyme-opt | FileCheck %s
// RUN: enzyme-opt %s --emit-bytecode | enzyme-opt | FileCheck %s
// RUN: enzyme-opt %s --symbol-dce | FileCheck %s

#dup = #enzyme.activity<enzyme_dup>

// CHECK: func.func private @f(
func.func private @f(%x: f64) -> f64 {
  return %x : f64
}
func.func private @"a \22b\22 (é"(f64) -> f64

// CHECK-LABEL: func.func @forward
// CHECK-COUNT-5: enzyme.fwddiff @f(%arg0, %arg1) {activity = [#enzyme<activity enzyme_dup>], ret_activity = [#enzyme<activity enzyme_dup>], width = 2 : i64} : (f64, tensor<2xf64>) -> (f64, tensor<2xf64>)
func.func @forward(%x: f64, %dx: tensor<2xf64>) {
  %0:2 = enzyme.fwddiff @f(%x, %dx) {activity = [#enzyme<activity enzyme_dup>], ret_activity = [#enzyme<activity enzyme_dup>], width = 2, strong_zero = false} : (f64, tensor<2xf64>) -> (f64, tensor<2xf64>)
  %1:2 = enzyme.fwddiff @f(%x, %dx) <{activity = [#dup], ret_activity = [#dup], width = 2}> : (f64, tensor<2xf64>) -> (f64, tensor<2xf64>)
  %2:2 = enzyme.fwddiff   // a comment with ) and enzyme.batch @g(
      @f(%x,
         %dx) <activity = [#enzyme.activity<enzyme_dup>], // one more, }
               ret_activity = [#dup], width = 2>
      : (f64, tensor<2xf64>) -> (f64, tensor<2xf64>) loc("enzyme.fwddiff"("other.py":1:2))
  %3:2 = "enzyme.fwddiff"(%x, %dx) {fn = @f, activity = [#enzyme<activity enzyme_dup>], ret_activity = [#enzyme<activity enzyme_dup>], width = 2} : (f64, tensor<2xf64>) -> (f64, tensor<2xf64>)
  %4:2 = "enzyme.fwddiff"(%x, %dx) <{fn = @f, activity = [#dup], ret_activity = [#dup]}> {width = 2} : (f64, tensor<2xf64>) -> (f64, tensor<2xf64>)
  return
}

// CHECK-LABEL: func.func @batch
// CHECK-COUNT-2: enzyme.batch @f(%arg0) {batch_shape = array<i64: 2, 3>} : (tensor<2x3xf64>) -> tensor<2x3xf64>
// CHECK: enzyme.batch @"a \22b\22 (\C3\A9"(%arg0) {batch_shape = array<i64: 2, 3>, enzyme.batch, note = "enzyme.batch @f(, fn = x"}
func.func @batch(%x: tensor<2x3xf64>) {
  %0 = enzyme.batch @f(%x) <batch_shape = [2, 3]> : (tensor<2x3xf64>) -> tensor<2x3xf64>
  %1 = "enzyme.batch"(%x) <{fn = @f, batch_shape = array<i64: 2, 3>}> : (tensor<2x3xf64>) -> tensor<2x3xf64>
  %2 = enzyme.batch @"a \22b\22 (é"(%x) {note = "enzyme.batch @f(, fn = x", enzyme.batch, batch_shape = array<i64: 2, 3>} : (tensor<2x3xf64>) -> tensor<2x3xf64>
  return
}

// CHECK-LABEL: func.func @region
// CHECK: enzyme.autodiff_region(%arg0, %arg0) {
// CHECK:   func.call @f
// CHECK:   enzyme.yield %{{.*}} : f64
// CHECK-NEXT: } attributes {activity = [#enzyme<activity enzyme_active>], extra, fn = "f", ret_activity = [#enzyme<activity enzyme_activenoneed>]} : (f64, f64) -> f64
func.func @region(%x: f64) {
  %0 = enzyme.autodiff_region(%x, %x) {
  ^bb0(%a: f64):
    %b = func.call @f(%a) : (f64) -> f64
    enzyme.yield %b : f64
  } <activity = [#enzyme.activity<enzyme_active>], ret_activity = [#enzyme.activity<enzyme_activenoneed>], fn = "f"> attributes {extra} : (f64, f64) -> f64
  return
}

// CHECK-LABEL: func.func @atomics
// CHECK: enzyme.atomic_rmw maximumf %arg0, %arg1[%arg2, %arg2] seq_cst fastmath<fast> {alignment = 8 : i64} : (f64, memref<?x?xf64>) -> f64
// CHECK: enzyme.affine_atomic_rmw addf %arg0, %arg1, (#map) [%arg2] monotonic : (f64, memref<?x?xf64>) -> f64
// CHECK: affine.if #set
func.func @atomics(%v: f64, %m: memref<?x?xf64>, %i: index) {
  %0 = enzyme.atomic_rmw maximumf %v, %m[%i, %i] seq_cst fastmath<fast> {alignment = 8} : (f64, memref<?x?xf64>) -> f64
  %1 = enzyme.affine_atomic_rmw addf %v, %m, (affine_map<(d) -> (d, d + 1)>) [%i] monotonic : (f64, memref<?x?xf64>) -> f64
  affine.if affine_set<(d) : (d >= 0, d <= 4)>(%i) {
    enzyme.fill_zero %m : memref<?x?xf64>
  }
  return
}

// CHECK: func.func private @quiet() attributes {enzyme_inactive, no_inline}
func.func private @quiet() attributes {enzyme_inactive}
func.func @uses_quiet() {
  call @quiet() : () -> ()
  return
}
