// RUN: enzyme-opt %s --split-input-file --enzyme-expand | FileCheck %s

// What is promised of a primal is not claimed of its shadow.

// CHECK-LABEL: func private @fwddiffef
// CHECK-NOT: alignment
// CHECK-DAG: vector.reduction <add>, %{{.*}} fastmath<nnan,ninf>
// CHECK-DAG: vector.reduction <add>, %{{.*}} fastmath<reassoc,nsz,contract>
func.func @f(%m: memref<vector<2xf64>>) -> f64 {
  %v = memref.load %m[] {alignment = 64} : memref<vector<2xf64>>
  %y = vector.reduction <add>, %v fastmath<nnan,ninf> : vector<2xf64> into f64
  return %y : f64
}
func.func @main(%m: memref<vector<2xf64>>, %dm: memref<vector<2xf64>>) -> (f64, f64) {
  %r:2 = enzyme.fwddiff @f(%m, %dm) {activity = [#enzyme<activity enzyme_dup>],
      ret_activity = [#enzyme<activity enzyme_dup>]}
      : (memref<vector<2xf64>>, memref<vector<2xf64>>) -> (f64, f64)
  return %r#0, %r#1 : f64, f64
}

// -----

// Inlined, the tail call would be given stack memory of its caller.

// CHECK-LABEL: func private @diffef
// CHECK: llvm.call @fill
llvm.func @fill(!llvm.ptr) attributes {enzyme_inactive}
llvm.func @g(%p: !llvm.ptr) {
  llvm.call tail @fill(%p) : (!llvm.ptr) -> ()
  llvm.return
}
llvm.func @f(%x: f64) -> f64 {
  %one = llvm.mlir.constant(1 : i64) : i64
  %p = llvm.alloca %one x f64 : (i64) -> !llvm.ptr
  llvm.call @g(%p) : (!llvm.ptr) -> ()
  %v = llvm.load %p : !llvm.ptr -> f64
  %y = llvm.fmul %x, %v : f64
  llvm.return %y : f64
}
func.func @main(%x: f64) -> f64 {
  %dx = enzyme.autodiff @f(%x, %x) {activity = [#enzyme<activity enzyme_active>],
      ret_activity = [#enzyme<activity enzyme_activenoneed>]} : (f64, f64) -> f64
  return %dx : f64
}

// -----

// A volatile load runs once, so its value is taped.

// CHECK-LABEL: func private @diffef
// CHECK: llvm.load volatile
// CHECK-NOT: llvm.load
func.func @f(%x: f64, %p: !llvm.ptr, %n: index) -> f64 {
  %c1 = arith.constant 1 : index
  %y = scf.for %i = %c1 to %n step %c1 iter_args(%a = %x) -> f64 {
    %v = llvm.load volatile %p : !llvm.ptr -> f64
    %b = arith.mulf %a, %v : f64
    scf.yield %b : f64
  }
  return %y : f64
}
func.func @main(%x: f64, %p: !llvm.ptr, %n: index) -> f64 {
  %dx = enzyme.autodiff @f(%x, %p, %n, %x) {activity = [#enzyme<activity enzyme_active>,
      #enzyme<activity enzyme_const>, #enzyme<activity enzyme_const>],
      ret_activity = [#enzyme<activity enzyme_activenoneed>]} : (f64, !llvm.ptr, index, f64) -> f64
  return %dx : f64
}
