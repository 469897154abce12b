// RUN: enzyme-opt %s --enzyme-mark-pointer-accesses=check-bounds | FileCheck %s --check-prefix=MARK
// RUN: enzyme-opt %s --enzyme-check-pointers | FileCheck %s
// RUN: enzyme-opt %s --enzyme-convert-to-llvm=negative-strides | FileCheck %s --check-prefix=SIGNED

llvm.func @f(%p: !llvm.ptr, %i: i64) -> f64 {
  // SIGNED: llvm.getelementptr %
  %at = llvm.getelementptr inbounds|nuw %p[%i] : (!llvm.ptr, i64) -> !llvm.ptr, f64
  // MARK: llvm.load {{.*}} {enzyme.accessed_as = f64, enzyme.check_bounds = true}
  // CHECK-NOT: cf.assert
  // CHECK: llvm.load
  %x = llvm.load %at : !llvm.ptr -> f64
  // CHECK: cf.assert {{.*}} "'llvm.store' of f64 reaches an array of another dtype"
  // CHECK: cf.assert {{.*}} "'llvm.store' is out of bounds"
  // CHECK-NEXT: llvm.store
  llvm.store %x, %p {enzyme.accessed_as = f64, enzyme.check_bounds = true} : f64, !llvm.ptr
  llvm.return %x : f64
}
