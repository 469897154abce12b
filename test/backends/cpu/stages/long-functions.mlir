// RUN: python %S/Inputs/long_functions.py | enzyme-opt --enzyme-split-long-functions | FileCheck %s

// An alloca stays ahead of any branch, and a vector is not passed on the stack.
// CHECK-LABEL: func.func @loops
// CHECK-NEXT: memref.alloca
// CHECK: %[[SLOTS:.*]] = llvm.inttoptr
// CHECK-COUNT-5: call @enzyme.part{{.*}}%[[SLOTS]]
// CHECK: llvm.store volatile %arg3
// CHECK-NEXT: call @enzyme.part
// CHECK-NEXT: memref.dealloc

// CHECK: func.func private @enzyme.part{{.*}}memref<?xf64> {llvm.noalias}{{.*}}"noinline"
// CHECK: %[[FIRST:.*]] = memref.load
// CHECK: llvm.store volatile %[[FIRST]]
// CHECK: func.func private @enzyme.part
// CHECK: %[[AGAIN:.*]] = llvm.load volatile
// CHECK: memref.store %[[AGAIN]]

// CHECK-LABEL: func.func @few_loops
// CHECK-NOT: call

// CHECK-LABEL: func.func @accesses
// CHECK-COUNT-5: call @enzyme.part

// CHECK-LABEL: func.func @branches
// CHECK-COUNT-4: scf.if
// CHECK-NEXT: call @enzyme.part
