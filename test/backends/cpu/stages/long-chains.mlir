// The input is written by Inputs/long_chains.py: 16 calls deep, and a sum of 1,024 terms.
// RUN: python %S/Inputs/long_chains.py > %t
// RUN: enzyme-opt %t --enzyme-cut-long-chains | FileCheck %s --check-prefix=CALLS --implicit-check-not=no_inline
// RUN: enzyme-opt %t --enzyme-cut-long-chains | FileCheck %s
// RUN: echo 'func.func @early() { llvm.call @f16() : () -> () return }' >> %t
// RUN: not enzyme-opt %t --enzyme-cut-long-chains 2>&1 | FileCheck %s --check-prefix=EARLY

// EARLY: error: this call has not passed --enzyme-convert-to-llvm

// CALLS: llvm.func @f16() attributes {no_inline}

// CHECK-COUNT-32: llvm.fadd
// CHECK-NEXT: %[[FENCED:.*]] = llvm.call_intrinsic "llvm.arithmetic.fence"
// CHECK-NEXT: llvm.fadd %[[FENCED]]
