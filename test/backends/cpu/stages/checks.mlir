// RUN: enzyme-opt %s --enzyme-check-divisions | FileCheck %s --check-prefix=DIVIDE
// RUN: enzyme-opt %s --enzyme-check-recursion | FileCheck %s --check-prefix=RECUR
// RUN: enzyme-opt %s --enzyme-shield-foreign-calls | FileCheck %s --check-prefix=SHIELD

llvm.func @putchar(i32) -> i32
llvm.func @sin(f64) -> f64

// DIVIDE-LABEL: @divide(
llvm.func @divide(%a: i32, %b: i32) -> i32 {
  // DIVIDE-NOT: cf.assert
  // DIVIDE: llvm.udiv
  %two = llvm.mlir.constant(2 : i32) : i32
  %half = llvm.udiv %a, %two : i32
  // DIVIDE: cf.assert {{.*}} "integer division by zero"
  // DIVIDE: cf.assert {{.*}} "integer division of -2147483648 by -1 overflows"
  // DIVIDE-NEXT: llvm.sdiv
  %quotient = llvm.sdiv %half, %b : i32
  llvm.return %quotient : i32
}

// RECUR: llvm.func @endless(%[[LIMIT:.*]]: i64)
// RECUR: llvm.icmp "uge" %{{.*}}, %[[LIMIT]]
// RECUR-NEXT: cf.assert {{.*}} "the recursion through this call exhausts the stack"
// RECUR-NEXT: llvm.call @endless(%[[LIMIT]])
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
