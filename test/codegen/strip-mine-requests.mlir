// RUN: enzyme-opt %s --enzyme-strip-mine-requests | FileCheck %s
// RUN: enzyme-opt %s --enzyme-mark-entries --enzyme-strip-mine-requests \
// RUN:   | FileCheck %s --check-prefix=CLOSED

#dup = #enzyme<activity enzyme_dup>
!v = memref<?xf64>

func.func private @square(%x: f64) -> f64 {
  %y = arith.mulf %x, %x : f64
  return %y : f64
}

// CHECK-LABEL: @numbers
// CHECK: %[[MOST:.*]] = scf.for
// CHECK:   tensor.extract_slice %arg1[%{{.*}}] [80] [1]
// CHECK:   enzyme.autodiff @square{{.*}}width = 80
// CHECK: %[[LAST:.*]] = enzyme.autodiff @square{{.*}}width = 80
// CHECK: tensor.insert_slice %[[LAST]] into %[[MOST]]
func.func @numbers(%x: f64, %seeds: tensor<800xf64>) -> tensor<800xf64> {
  %dx = enzyme.autodiff @square(%x, %seeds) {activity = [#enzyme<activity enzyme_active>],
    ret_activity = [#enzyme<activity enzyme_activenoneed>], width = 800
  } : (f64, tensor<800xf64>) -> tensor<800xf64>
  return %dx : tensor<800xf64>
}

func.func private @into(%x: memref<f64>, %y: memref<f64>) {
  %a = memref.load %x[] : memref<f64>
  memref.store %a, %y[] : memref<f64>
  return
}

// The last strip takes what is left. A buffer that is only written needs no copy.
// CHECK-LABEL: @remainder
// CHECK-NOT: memref.copy
// CHECK: enzyme.fwddiff @into{{.*}}width = 64
// CHECK: enzyme.fwddiff @into{{.*}}width = 65
func.func @remainder(%x: memref<f64>, %dx: memref<129xf64>, %y: memref<f64> {llvm.noalias},
                     %dy: memref<129xf64>) {
  enzyme.fwddiff @into(%x, %dx, %y, %dy) {activity = [#dup, #dup], ret_activity = [], width = 129}
    : (memref<f64>, memref<129xf64>, memref<f64>, memref<129xf64>) -> ()
  return
}

// CHECK-LABEL: @may_overlap
// CHECK-NEXT: width = 129
func.func @may_overlap(%x: memref<f64>, %dx: memref<129xf64>, %y: memref<f64>, %dy: memref<129xf64>) {
  enzyme.fwddiff @into(%x, %dx, %y, %dy) {activity = [#dup, #dup], ret_activity = [], width = 129}
    : (memref<f64>, memref<129xf64>, memref<f64>, memref<129xf64>) -> ()
  return
}

func.func private @update(%x: !v) {
  affine.for %i = 0 to 9 {
    %a = affine.load %x[%i] : !v
    %b = arith.mulf %a, %a : f64
    affine.store %b, %x[%i] : !v
  }
  return
}

// CHECK-LABEL: @in_place
// CHECK: scf.for
// CHECK-NEXT: memref.copy %arg0, %[[COPY:.*]] :
// CHECK: enzyme.fwddiff @update(%[[COPY]], {{.*}}width = 48
// CHECK: enzyme.fwddiff @update(%arg0, {{.*}}width = 48
func.func @in_place(%x: !v {llvm.noalias}, %dx: memref<96x?xf64>) {
  enzyme.fwddiff @update(%x, %dx) {activity = [#dup], ret_activity = [], width = 96}
    : (!v, memref<96x?xf64>) -> ()
  return
}

func.func private @count()
func.func private @counted(%x: f64) -> f64 {
  func.call @count() : () -> ()
  return %x : f64
}

// CHECK-LABEL: @has_effects
// CHECK-NEXT: width = 800
func.func @has_effects(%x: f64, %dx: tensor<800xf64>) -> tensor<800xf64> {
  %dy = enzyme.fwddiff @counted(%x, %dx) {activity = [#dup],
    ret_activity = [#enzyme<activity enzyme_dupnoneed>], width = 800
  } : (f64, tensor<800xf64>) -> tensor<800xf64>
  return %dy : tensor<800xf64>
}

// Where all callers are known, they show that the buffers of a helper are distinct.
// CLOSED-LABEL: func.func private @helper
// CLOSED: width = 48
// CHECK-LABEL: func.func private @helper
// CHECK-NEXT: width = 96
func.func private @helper(%x: !v, %dx: memref<96x?xf64>) {
  enzyme.fwddiff @update(%x, %dx) {activity = [#dup], ret_activity = [], width = 96}
    : (!v, memref<96x?xf64>) -> ()
  return
}
func.func @helped(%x: !v, %dx: memref<96x?xf64>) {
  call @helper(%x, %dx) : (!v, memref<96x?xf64>) -> ()
  return
}
