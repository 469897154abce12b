// RUN: enzyme-opt %s --enzyme-catch-faults --mlir-print-local-scope -o %t
// RUN: FileCheck %s --check-prefix=DIVIDE < %t
// RUN: FileCheck %s --check-prefix=RECUR < %t
// RUN: FileCheck %s --check-prefix=SHIELD < %t

// DIVIDE: enzyme.checks = [loc("integer division by zero"(
// DIVIDE-SAME: loc("integer division of -2147483648 by -1 overflows"(
// RECUR: loc("the recursion through this call exhausts the stack"(

llvm.func @putchar(i32) -> i32
llvm.func @sin(f64) -> f64

// DIVIDE-LABEL: @divide(
llvm.func @divide(%a: i32, %b: i32) -> i32 {
  // DIVIDE-NOT: @_mlir_enzyme_fail
  // DIVIDE: llvm.udiv
  %two = llvm.mlir.constant(2 : i32) : i32
  %half = llvm.udiv %a, %two : i32
  // DIVIDE-COUNT-2: llvm.call @_mlir_enzyme_fail(
  // DIVIDE: llvm.sdiv
  %quotient = llvm.sdiv %half, %b : i32
  llvm.return %quotient : i32
}

// RECUR: llvm.func @endless(%[[LIMIT:.*]]: i64)
// RECUR: llvm.icmp "uge" %{{.*}}, %[[LIMIT]]
// RECUR-NEXT: llvm.cond_br
// RECUR: llvm.call @_mlir_enzyme_fail(
// RECUR: llvm.call @endless(%[[LIMIT]])
llvm.func @endless() {
  llvm.call @endless() : () -> ()
  llvm.return
}

// SHIELD-LABEL: @calls(
llvm.func @calls(%x: f64, %c: i32) {
  // SHIELD-NEXT: llvm.call @sin(
  %y = llvm.call @sin(%x) : (f64) -> f64
  // SHIELD: llvm.call @_mlir_enzyme_shield(
  // SHIELD-NEXT: llvm.call @putchar(
  // SHIELD-NEXT: llvm.call @_mlir_enzyme_unshield(
  %d = llvm.call @putchar(%c) : (i32) -> i32
  // RECUR: %[[ASKED:.*]] = llvm.call @_mlir_enzyme_stack_limit()
  // RECUR-NEXT: llvm.call @endless(%[[ASKED]])
  llvm.call @endless() : () -> ()
  llvm.return
}
