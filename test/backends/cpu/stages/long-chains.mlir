// The input is written by Inputs/long_chains.py: 17 calls deep, and a sum of 1,024 terms.
// RUN: python %S/Inputs/long_chains.py > %t
// RUN: enzyme-opt %t --enzyme-limit-inlining | FileCheck %s --check-prefix=CALLS --implicit-check-not=no_inline
// RUN: enzyme-opt %t --enzyme-fence-long-chains | FileCheck %s

// CALLS: llvm.func @f15() attributes {no_inline}

// CHECK-COUNT-32: llvm.fadd
// CHECK-NEXT: %[[FENCED:.*]] = llvm.call_intrinsic "llvm.arithmetic.fence"
// CHECK-NEXT: llvm.fadd %[[FENCED]]
