// Passes run in the order given, ours among MLIR's, at any nesting.
// RUN: enzyme-opt %s -enzyme-simplify-math --affine-loop-normalize -cse | FileCheck %s --check-prefix=ONE
// RUN: enzyme-opt %s --cse --enzyme-simplify-math | FileCheck %s --check-prefix=TWO
// RUN: enzyme-opt %s --pass-pipeline='builtin.module(func.func(enzyme-simplify-math, cse))' | FileCheck %s --check-prefix=OUTER
// RUN: enzyme-opt %s --pass-pipeline 'any(builtin.module(any(enzyme-simplify-math), canonicalize{max-iterations=2}), cse)' --verify-each=0 | FileCheck %s --check-prefix=INNER
// RUN: enzyme-opt %s --enzyme-simplify-math --cse --mlir-print-ir-after-all --mlir-timing 2>&1 >/dev/null | FileCheck %s --check-prefix=DUMP
// RUN: enzyme-opt %s --enzyme --cse --canonicalize --mlir-print-ir-before=cse --mlir-print-ir-after=enzyme,cse 2>&1 >/dev/null | FileCheck %s --check-prefix=SOME --implicit-check-not=Dump
// RUN: enzyme-opt --mlir-print-debuginfo --mlir-print-local-scope < %s | FileCheck %s --check-prefix=LOC
// RUN: not enzyme-opt %s --enzyme-lower-to-llvm --mlir-print-ir-after=bufferize 2>&1 | FileCheck %s --check-prefix=UNKNOWN
// RUN: not enzyme-opt %s --enzyme-attach-target=registers=99999999999999999999 2>&1 | FileCheck %s --check-prefix=HUGE

// UNKNOWN: error: unknown pass or option 'bufferize'
// HUGE: error: enzyme-attach-target: a size must fit in 64 bits
// SOME: IR Dump After enzyme
// SOME: IR Dump Before cse
// SOME: IR Dump After cse
// ONE-NOT: arith.addf
// ONE: return %0, %0
// TWO: return %0, %1
// OUTER: return %0, %0
// OUTER: arith.addf
// INNER: arith.addf
// INNER: module @inner
// INNER-NOT: arith.addf
// DUMP: IR Dump After enzyme-simplify-math
// DUMP: IR Dump After cse
// DUMP: Execution time report
// DUMP: enzyme-simplify-math
// DUMP: Total

func.func @f(%x: f64) -> (f64, f64) {
  %zero = arith.constant 0.0 : f64
  // LOC: arith.addf {{.*}} loc("<stdin>":[[@LINE+1]]:8)
  %y = arith.addf %x, %zero : f64
  %a = math.sin %x : f64
  %b = math.sin %y : f64
  return %a, %b : f64, f64
}

module @inner {
  func.func @g(%x: f64) -> f64 {
    %zero = arith.constant 0.0 : f64
    %y = arith.addf %x, %zero : f64
    return %y : f64
  }
}
