// RUN: enzyme-opt %s --enzyme | FileCheck %s

// The adjoint of the root is guarded by the condition. That of the sine, which is never discarded,
// is not.
// CHECK-LABEL: func.func private @diffechosen(
// CHECK-SAME: %[[C:arg1]]: i1
// CHECK: %[[SINE:.*]] = arith.mulf
// CHECK: %[[SEED:.*]] = arith.select %[[C]], %[[SINE]], %[[ZERO:.*]] : f64
// CHECK: %[[TERM:.*]] = arith.divf %[[SEED]],
// CHECK: %[[GUARDED:.*]] = arith.select %[[C]], %[[TERM]], %[[ZERO]]
// CHECK-NEXT: return %[[GUARDED]]
func.func private @chosen(%x: f64, %c: i1, %other: f64) -> f64 {
  %root = math.sqrt %x : f64
  %one = arith.select %c, %root, %other : f64
  %y = math.sin %one : f64
  return %y : f64
}

// A value that has another use is never only discarded.
// CHECK-LABEL: func.func private @diffeused_again(
// CHECK: arith.divf
// CHECK-NOT: arith.select
// CHECK: return
func.func private @used_again(%x: f64, %c: i1, %other: f64) -> f64 {
  %root = math.sqrt %x : f64
  %one = arith.select %c, %root, %other : f64
  %y = arith.addf %one, %root : f64
  return %y : f64
}

func.func @main(%x: f64, %c: i1, %seed: f64) -> (f64, f64) {
  %a = enzyme.autodiff @chosen(%x, %c, %x, %seed) {
    activity = [#enzyme<activity enzyme_active>, #enzyme<activity enzyme_const>,
                #enzyme<activity enzyme_const>],
    ret_activity = [#enzyme<activity enzyme_activenoneed>]
  } : (f64, i1, f64, f64) -> f64
  %b = enzyme.autodiff @used_again(%x, %c, %x, %seed) {
    activity = [#enzyme<activity enzyme_active>, #enzyme<activity enzyme_const>,
                #enzyme<activity enzyme_const>],
    ret_activity = [#enzyme<activity enzyme_activenoneed>]
  } : (f64, i1, f64, f64) -> f64
  return %a, %b : f64, f64
}
