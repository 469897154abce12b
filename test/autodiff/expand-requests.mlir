// RUN: enzyme-opt %s --enzyme-expand-requests | FileCheck %s
// RUN: enzyme-opt %s --enzyme-expand-requests --enzyme-drop-generated-marks \
// RUN:   | FileCheck %s --check-prefix=PLAIN --implicit-check-not=enzyme.generated

func.func private @sine(%x: f64) -> f64 {
  %y = math.sin %x : f64
  return %y : f64
}
func.func private @cosine(%x: f64) -> f64 {
  %y = math.cos %x : f64
  return %y : f64
}
func.func private @first(%x: memref<2xf64>) -> f64 {
  %c0 = arith.constant 0 : index
  %y = memref.load %x[%c0] : memref<2xf64>
  return %y : f64
}

// CHECK-LABEL: func.func @main(
// CHECK: call @fwddiffefirst(
// CHECK: call @batched_sine(
// CHECK: call @batched_cosine(
func.func @main(%x: memref<2xf64> {llvm.noalias}, %dx: memref<2xf64> {llvm.noalias},
                %t: tensor<4xf64>) -> (f64, tensor<4xf64>) {
  %d = enzyme.fwddiff @first(%x, %dx) {
    activity = [#enzyme<activity enzyme_dup>], ret_activity = [#enzyme<activity enzyme_dupnoneed>]
  } : (memref<2xf64>, memref<2xf64>) -> f64
  %a = enzyme.batch @sine(%t) {batch_shape = array<i64: 4>} : (tensor<4xf64>) -> tensor<4xf64>
  %b = enzyme.batch @cosine(%a) {batch_shape = array<i64: 4>, enzyme.as_loops}
      : (tensor<4xf64>) -> tensor<4xf64>
  return %d, %b : f64, tensor<4xf64>
}

// CHECK: func.func private @fwddiffefirst({{.*}} {llvm.noalias}) -> f64 attributes {enzyme.generated}
// PLAIN: func.func private @fwddiffefirst(%arg0: memref<2xf64>, %arg1: memref<2xf64>) -> f64 {

// CHECK-LABEL: func.func private @batched_sine(
// CHECK-NEXT: math.sin {{.*}} : tensor<4xf64>

// CHECK-LABEL: func.func private @batched_cosine(
// CHECK: scf.for
// CHECK: } {enzyme.lane_by_lane, enzyme.parallel}
