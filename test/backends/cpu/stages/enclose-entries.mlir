// RUN: enzyme-opt %s --enzyme-catch-faults --split-input-file --verify-diagnostics | FileCheck %s

// CHECK:      llvm.func internal @body(%{{.*}}: !llvm.ptr) {
// CHECK:      llvm.func @_mlir_enzyme_entry.0(%[[FRAME:.*]]: !llvm.ptr) -> i32
// CHECK-SAME:   enzyme.entry = "f"
// CHECK-NEXT:   %[[BODY:.*]] = llvm.mlir.addressof @body
// CHECK-NEXT:   %[[STATUS:.*]] = llvm.call @_mlir_enzyme_enter(%[[BODY]], %[[FRAME]])
// CHECK-NEXT:   llvm.return %[[STATUS]]
llvm.func @body(%frame: !llvm.ptr) attributes {enzyme.entry = "f"} {
  llvm.return
}

// -----

// expected-error @below {{an entry to enclose must be an llvm.func}}
func.func @too_early() attributes {enzyme.entry = "f"} {
  return
}
