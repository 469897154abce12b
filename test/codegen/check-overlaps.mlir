// RUN: enzyme-opt %s --enzyme-check-overlaps | FileCheck %s --check-prefixes=CHECK,DISTINCT
// RUN: enzyme-opt %s --enzyme-check-overlaps=overlapping | FileCheck %s --check-prefixes=CHECK,ANY

func.func private @f(%x: memref<f64>) -> f64 {
  %y = memref.load %x[] : memref<f64>
  return %y : f64
}

// CHECK-LABEL: func.func @two_arguments(
// DISTINCT-NOT: cf.assert
// ANY: cf.assert
// CHECK: enzyme.autodiff
func.func @two_arguments(%x: memref<f64>, %dx: memref<f64>, %seed: f64) {
  enzyme.autodiff @f(%x, %dx, %seed) {
    activity = [#enzyme<activity enzyme_dup>], ret_activity = [#enzyme<activity enzyme_activenoneed>]
  } : (memref<f64>, memref<f64>, f64) -> ()
  return
}

module @nested {
  func.func private @g(%x: memref<f64>) -> f64 {
    %y = memref.load %x[] : memref<f64>
    return %y : f64
  }

  // CHECK-LABEL: func.func @one_argument(
  // CHECK: cf.assert {{.*}} "the shadow of argument 0 overlaps argument 0"
  // CHECK-NEXT: enzyme.autodiff
  func.func @one_argument(%x: memref<f64>, %seed: f64) {
    enzyme.autodiff @g(%x, %x, %seed) {
      activity = [#enzyme<activity enzyme_dup>], ret_activity = [#enzyme<activity enzyme_activenoneed>]
    } : (memref<f64>, memref<f64>, f64) -> ()
    return
  }
}
