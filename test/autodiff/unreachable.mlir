// RUN: enzyme-opt %s | FileCheck %s --check-prefix=KEPT
// RUN: enzyme-opt %s --enzyme-expand | FileCheck %s --implicit-check-not=enzyme.push --implicit-check-not=^bb
// RUN: enzyme-run %s --entry gradient 3.0 | FileCheck %s --check-prefix=VALUE

// Reading keeps a block that no branch leads to. Whatever it holds, a transform drops it.

// KEPT-COUNT-3: no predecessors
// VALUE: 6.0

// CHECK-LABEL: llvm.func @square
llvm.func @square(%x: f64) -> f64 {
  %y = llvm.fmul %x, %x : f64
  llvm.return %y : f64
^dead:
  llvm.br ^loop(%x : f64)
^loop(%carry: f64):
  %next = llvm.fadd %carry, %y : f64
  llvm.br ^loop(%next : f64)
}

// CHECK-LABEL: func.func @gradient
// CHECK: call @diffesquare
// CHECK-NOT: @fwddiffesquare
func.func @gradient(%x: f64) -> f64 {
  %one = arith.constant 1.0 : f64
  %stack = "enzyme.init"() : () -> !enzyme.Cache<f64>
  "enzyme.push"(%stack, %one) : (!enzyme.Cache<f64>, f64) -> ()
  %seed = scf.execute_region -> f64 {
    %top = "enzyme.pop"(%stack) : (!enzyme.Cache<f64>) -> f64
    scf.yield %top : f64
  ^dead:
    "enzyme.push"(%stack, %x) : (!enzyme.Cache<f64>, f64) -> ()
    scf.yield %x : f64
  }
  %dx = enzyme.autodiff @square(%x, %seed) {
    activity = [#enzyme<activity enzyme_active>],
    ret_activity = [#enzyme<activity enzyme_activenoneed>]
  } : (f64, f64) -> f64
  return %dx : f64
^dead:
  %tangent = enzyme.fwddiff @square(%x, %one) {
    activity = [#enzyme<activity enzyme_dup>],
    ret_activity = [#enzyme<activity enzyme_dupnoneed>]
  } : (f64, f64) -> f64
  return %tangent : f64
}
