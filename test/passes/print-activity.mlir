// RUN: enzyme-opt %s --print-activity-analysis=funcs=f -o /dev/null | FileCheck %s
// RUN: enzyme-opt %s --print-activity-analysis=inactive-args -o /dev/null | FileCheck %s --check-prefix=NONE --implicit-check-not=Active
// RUN: enzyme-opt %s --print-activity-analysis='infer annotate' | FileCheck %s --check-prefix=INFER
// RUN: not enzyme-opt %s --print-activity-analysis=funcs=g 2>&1 | FileCheck %s --check-prefix=MISSING

// CHECK: @f:
// CHECK-NEXT: "x": Active
// CHECK-NEXT: "k": Constant
// CHECK-NEXT: "exp": Constant
// CHECK-NEXT: "product": Active
// NONE: "product": Constant
// INFER: "x": Constant
// INFER: "exp": Active
// INFER: math.exp {{.*}}enzyme.icv = false
// MISSING: error: print-activity-analysis: there is no function 'g'
func.func @f(%x: f64 {enzyme.tag = "x"}, %k: f64 {enzyme.const, enzyme.tag = "k"}) -> f64 {
  %e = math.exp %k {tag = "exp"} : f64
  %y = arith.mulf %x, %e {tag = "product"} : f64
  return %y : f64
}

func.func @main(%x: f64) -> f64 {
  %dy = enzyme.fwddiff @f(%x, %x, %x) {activity = [#enzyme<activity enzyme_const>, #enzyme<activity enzyme_dup>], ret_activity = [#enzyme<activity enzyme_dupnoneed>]} : (f64, f64, f64) -> f64
  return %dy : f64
}
