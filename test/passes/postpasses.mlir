// RUN: enzyme-opt %s --enzyme | FileCheck %s --check-prefix=PLAIN
// RUN: enzyme-opt %s --enzyme='postpasses=canonicalize,remove-unnecessary-enzyme-ops,convert-math-to-llvm dataflow' | FileCheck %s
// RUN: enzyme-opt %s --pass-pipeline='builtin.module(enzyme{postpasses="canonicalize{max-iterations=3 top-down=true},convert-math-to-llvm" verifyPostPasses=false})' | FileCheck %s
// RUN: not enzyme-opt %s --enzyme=postpasses=enzyme-batch 2>&1 | FileCheck %s --check-prefix=MODULE

// PLAIN: func.func private @fwddiffef
// PLAIN: math.cos
// MODULE: error: 'enzyme-batch' runs on a module, not on 'func.func'

// CHECK: math.sin
// CHECK: func.func private @fwddiffef
// CHECK: llvm.intr.cos
func.func @f(%x: f64) -> f64 {
  %y = math.sin %x : f64
  return %y : f64
}

func.func @main(%x: f64) -> f64 {
  %dy = enzyme.fwddiff @f(%x, %x) {activity = [#enzyme<activity enzyme_dup>], ret_activity = [#enzyme<activity enzyme_dupnoneed>]} : (f64, f64) -> f64
  return %dy : f64
}
