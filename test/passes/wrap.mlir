// RUN: enzyme-opt %s --enzyme-wrap="infn=f outfn= argTys=enzyme_active,enzyme_const retTys=enzyme_active mode=ReverseModeCombined" | FileCheck %s --check-prefix=REPLACE
// RUN: enzyme-opt %s --enzyme-wrap="infn=f outfn=df argTys=enzyme_dup,enzyme_dup retTys=enzyme_dup width=3" | FileCheck %s --check-prefix=ADD
// RUN: enzyme-opt %s --enzyme-wrap="infn=g argTys=enzyme_dup retTys=enzyme_const strongZero" | FileCheck %s --check-prefix=CALLED
// RUN: enzyme-opt %s --pass-pipeline="builtin.module(enzyme-wrap{infn=f argTys=enzyme_dup,enzyme_const retTys=enzyme_dupnoneed},enzyme-wrap{infn=f argTys=enzyme_active,enzyme_const,enzyme_const retTys=enzyme_active mode=ReverseModeCombined})" | FileCheck %s --check-prefix=TWICE

// REPLACE: func.func @f(%arg0: f64, %arg1: f64, %arg2: f64) -> f64
// REPLACE-NOT: @diffef
// ADD: func.func @f(%arg0: f64, %arg1: f64) -> f64
// ADD: func.func private @df(%arg0: f64, %arg1: tensor<3xf64>, %arg2: f64, %arg3: tensor<3xf64>) -> (f64, tensor<3xf64>)
// CALLED: call @g_primal
// CALLED: func.func @g(%arg0: f64, %arg1: f64) {
// CALLED: func.func private @g_primal(%arg0: f64) -> f64
// TWICE: func.func @f(%arg0: f64, %arg1: f64, %arg2: f64, %arg3: f64) -> f64

// RUN: not enzyme-opt %s --enzyme-wrap 2>&1 | FileCheck %s --check-prefix=NO-NAME
// NO-NAME: error: enzyme-wrap: name the function to differentiate with 'infn'
// RUN: not enzyme-opt %s --enzyme-wrap=infn=h 2>&1 | FileCheck %s --check-prefix=MISSING
// MISSING: error: enzyme-wrap: there is no function 'h'
// RUN: not enzyme-opt %s --enzyme-wrap="infn=g outfn=f" 2>&1 | FileCheck %s --check-prefix=TAKEN
// TAKEN: error: enzyme-wrap: the name 'f' is taken
// RUN: not enzyme-opt %s --enzyme-wrap="infn=g mode=Backward" 2>&1 | FileCheck %s --check-prefix=MODE
// MODE: error: enzyme-wrap: the mode 'Backward' is unknown; use ForwardMode, ReverseModeCombined, ReverseModePrimal, ReverseModeGradient
// RUN: not enzyme-opt %s --enzyme-wrap="infn=g argTys=dup" 2>&1 | FileCheck %s --check-prefix=ACTIVITY
// ACTIVITY: error: enzyme-wrap: 'argTys' holds 'dup'; use enzyme_const,
// RUN: not enzyme-opt %s --enzyme-wrap="infn=f argTys=enzyme_dup retTys=enzyme_dup" 2>&1 | FileCheck %s --check-prefix=TOO-FEW
// TOO-FEW: wrap.mlir:[[@LINE+1]]:1: error: enzyme-wrap needs one entry in 'argTys' for each argument
func.func @f(%x: f64, %k: f64) -> f64 {
  %s = call @g(%x) : (f64) -> f64
  %y = arith.mulf %s, %k : f64
  return %y : f64
}

func.func @g(%x: f64) -> f64 {
  %y = math.sin %x : f64
  return %y : f64
}
