// RUN: enzyme-run %s --entry main 3.0 1.0 | FileCheck %s

// The reverse rule of @g comes from its forward rule, whose results are structs.
// CHECK: 9
// CHECK-NEXT: 6
!s = !llvm.struct<(f64, f64)>
func.func private @g(%x: f64) -> !s attributes {enzyme.forward_rule = @dg}
func.func private @dg(%x: f64, %dx: f64) -> (!s, !s) {
  %u = llvm.mlir.poison : !s
  %a = llvm.insertvalue %x, %u[0] : !s
  %b = llvm.insertvalue %x, %a[1] : !s
  %c = llvm.insertvalue %dx, %u[0] : !s
  %d = llvm.insertvalue %dx, %c[1] : !s
  return %b, %d : !s, !s
}
func.func private @f(%x: f64) -> f64 {
  %s = call @g(%x) : (f64) -> !s
  %a = llvm.extractvalue %s[0] : !s
  %b = llvm.extractvalue %s[1] : !s
  %y = arith.mulf %a, %b : f64
  return %y : f64
}
func.func @main(%x: f64, %dy: f64) -> (f64, f64) {
  %r:2 = enzyme.autodiff @f(%x, %dy) <{activity = [#enzyme.activity<enzyme_active>], ret_activity = [#enzyme.activity<enzyme_active>]}> : (f64, f64) -> (f64, f64)
  return %r#0, %r#1 : f64, f64
}
