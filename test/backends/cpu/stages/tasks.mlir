// RUN: enzyme-opt %s --enzyme-merge-tasks | FileCheck %s --check-prefix=MERGE --implicit-check-not=@b
// RUN: enzyme-opt %s --enzyme-launch-tasks | FileCheck %s
// RUN: enzyme-opt %s --enzyme-launch-tasks --enzyme-launch-tasks | FileCheck %s

// CHECK: llvm.func internal @_mlir_piece.a(
// CHECK: llvm.call @a(
// CHECK: llvm.func internal @_mlir_launch.a(
// CHECK: llvm.cond_br
// CHECK: llvm.call @a(
// CHECK: llvm.mlir.addressof @_mlir_piece.a
// CHECK-NEXT: llvm.call @_mlir_enzyme_share(
llvm.func internal @a(%first: i64, %end: i64, %step: i64, %p: !llvm.ptr) attributes {enzyme.task} {
  llvm.store %first, %p : i64, !llvm.ptr
  llvm.return
}

llvm.func internal @b(%first: i64, %end: i64, %step: i64, %p: !llvm.ptr) attributes {enzyme.task} {
  llvm.store %first, %p : i64, !llvm.ptr
  llvm.return
}

// MERGE-COUNT-2: llvm.call @a(
// CHECK-LABEL: llvm.func @f(
// CHECK-NEXT: llvm.call @_mlir_launch.a(
// CHECK-NEXT: llvm.call @_mlir_launch.b(
llvm.func @f(%n: i64, %p: !llvm.ptr) {
  llvm.call @a(%n, %n, %n, %p) : (i64, i64, i64, !llvm.ptr) -> ()
  llvm.call @b(%n, %n, %n, %p) : (i64, i64, i64, !llvm.ptr) -> ()
  llvm.return
}
