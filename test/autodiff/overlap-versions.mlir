// RUN: enzyme-opt %s --enzyme-expand | FileCheck %s
// RUN: enzyme-opt %s --enzyme \
// RUN:   | FileCheck %s --check-prefix=PLAIN --implicit-check-not=.distinct
// RUN: enzyme-opt %s --enzyme-expand=versions=false \
// RUN:   | FileCheck %s --check-prefix=PLAIN --implicit-check-not=.distinct

#dup = #enzyme<activity enzyme_dup>
!m = memref<?x?xf64>
!v = memref<?xf64>

func.func private @product(%n: index, %a: !m, %b: !m, %c: !m) {
  affine.for %i = 0 to %n {
    affine.for %k = 0 to %n {
      affine.for %j = 0 to %n {
        %x = affine.load %a[%i, %k] : !m
        %y = affine.load %b[%k, %j] : !m
        %z = affine.load %c[%i, %j] : !m
        %sum = math.fma %x, %y, %z : f64
        affine.store %sum, %c[%i, %j] : !m
      }
    }
  }
  return
}
func.func private @squares(%x: !v) {
  linalg.mul ins(%x, %x : !v, !v) outs(%x : !v)
  return
}
func.func private @pair(%x: memref<f64>, %y: memref<f64>) {
  memref.copy %x, %y : memref<f64> to memref<f64>
  return
}
func.func private @elsewhere()
func.func private @opaque(%x: !v) {
  call @elsewhere() : () -> ()
  call @squares(%x) : (!v) -> ()
  return
}

// PLAIN: func.func private @diffeproduct(
func.func @main(%n: index, %a: !m, %da: !m, %b: !m, %db: !m, %c: !m, %dc: !m, %x: !v, %dx: !v,
                %p: memref<f64>, %dp: memref<f64>, %q: memref<f64>, %dq: memref<f64>) {
  enzyme.autodiff @product(%n, %a, %da, %b, %db, %c, %dc) {
    activity = [#enzyme<activity enzyme_const>, #dup, #dup, #dup], ret_activity = []
  } : (index, !m, !m, !m, !m, !m, !m) -> ()
  enzyme.autodiff @squares(%x, %dx) {activity = [#dup], ret_activity = []} : (!v, !v) -> ()
  enzyme.autodiff @pair(%p, %dp, %q, %dq) {activity = [#dup, #dup], ret_activity = []}
      : (memref<f64>, memref<f64>, memref<f64>, memref<f64>) -> ()
  enzyme.autodiff @opaque(%x, %dx) {activity = [#dup], ret_activity = []} : (!v, !v) -> ()
  enzyme.fwddiff @squares(%x, %dx) {activity = [#dup], ret_activity = []} : (!v, !v) -> ()
  return
}

// CHECK-LABEL: func.func private @diffeproduct.distinct(
// CHECK-SAME: {llvm.noalias}
// CHECK-NOT: memref.alloc
// CHECK-LABEL: func.func private @diffeproduct.overlapping(
// CHECK-NOT: llvm.noalias
// CHECK: memref.alloc
// CHECK-LABEL: func.func private @diffeproduct(
// CHECK: {enzyme.version_test = false}
// CHECK-NEXT: scf.if
// CHECK-NEXT: call @diffeproduct.distinct(
// CHECK-NEXT: } else {
// CHECK-NEXT: call @diffeproduct.overlapping(

// A shadow may lie in the same array as its primal.
// CHECK-LABEL: func.func private @diffesquares(
// CHECK: call @diffesquares.overlapping(

// No test without a loop, with a call that may reach any memory, or in forward mode.
// CHECK-NOT: memref.extract_aligned_pointer_as_index
// CHECK-NOT: .distinct
