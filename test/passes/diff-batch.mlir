// RUN: enzyme-opt %s --enzyme-diff-batch | FileCheck %s
// RUN: enzyme-opt %s --enzyme-diff-batch --enzyme-batch-to-tensor | FileCheck %s --check-prefix=TENSOR --implicit-check-not=enzyme.concat --implicit-check-not=enzyme.extract

// TENSOR: tensor.extract

func.func @square(%x: f64) -> f64 {
  %y = arith.mulf %x, %x : f64
  return %y : f64
}

// CHECK-LABEL: func.func @forward
// CHECK-NEXT: %[[V:.*]] = math.sin
// CHECK-NEXT: %[[D:.*]] = enzyme.concat(%arg1, %[[V]])
// CHECK-NEXT: %[[R:.*]]:2 = enzyme.fwddiff @square(%arg0, %[[D]]) {{.*}}width = 2
// CHECK-NEXT: %[[A:.*]] = enzyme.extract %[[R]]#1[0]
// CHECK-NEXT: %[[B:.*]] = enzyme.extract %[[R]]#1[1]
// CHECK-NEXT: enzyme.fwddiff @square(%arg1, %arg1)
// CHECK-NEXT: return %[[R]]#0, %[[A]], %[[B]]
func.func @forward(%x: f64, %u: f64) -> (f64, f64, f64) {
  %y, %a = enzyme.fwddiff @square(%x, %u) {activity = [#enzyme<activity enzyme_dup>], ret_activity = [#enzyme<activity enzyme_dup>]} : (f64, f64) -> (f64, f64)
  %v = math.sin %u : f64
  %z, %b = enzyme.fwddiff @square(%x, %v) {activity = [#enzyme<activity enzyme_dup>], ret_activity = [#enzyme<activity enzyme_dup>]} : (f64, f64) -> (f64, f64)
  %w, %c = enzyme.fwddiff @square(%u, %u) {activity = [#enzyme<activity enzyme_dup>], ret_activity = [#enzyme<activity enzyme_dup>]} : (f64, f64) -> (f64, f64)
  return %z, %a, %b : f64, f64, f64
}

// The second seed comes from the first gradient, so only the first and third can merge.
// CHECK-LABEL: func.func @chained
// CHECK: enzyme.concat(%arg1, %arg0)
// CHECK-NEXT: enzyme.autodiff {{.*}}width = 2
// CHECK: enzyme.autodiff {{.*}} : (f64, f64) -> f64
// CHECK-NEXT: return
func.func @chained(%x: f64, %u: f64) -> (f64, f64) {
  %a = enzyme.autodiff @square(%x, %u) {activity = [#enzyme<activity enzyme_active>], ret_activity = [#enzyme<activity enzyme_activenoneed>]} : (f64, f64) -> f64
  %b = enzyme.autodiff @square(%x, %a) {activity = [#enzyme<activity enzyme_active>], ret_activity = [#enzyme<activity enzyme_activenoneed>]} : (f64, f64) -> f64
  %c = enzyme.autodiff @square(%x, %x) {activity = [#enzyme<activity enzyme_active>], ret_activity = [#enzyme<activity enzyme_activenoneed>]} : (f64, f64) -> f64
  return %b, %c : f64, f64
}

memref.global "private" @count : memref<f64> = dense<0.0>
func.func @counting(%x: f64) -> f64 {
  %m = memref.get_global @count : memref<f64>
  %old = memref.atomic_rmw addf %x, %m[] : (f64, memref<f64>) -> f64
  return %old : f64
}

// CHECK-LABEL: func.func @effects
// CHECK-NOT: width
func.func @effects(%x: f64, %u: f64) -> (f64, f64) {
  %a = enzyme.fwddiff @counting(%x, %u) {activity = [#enzyme<activity enzyme_dup>], ret_activity = [#enzyme<activity enzyme_dupnoneed>]} : (f64, f64) -> f64
  %b = enzyme.fwddiff @counting(%x, %x) {activity = [#enzyme<activity enzyme_dup>], ret_activity = [#enzyme<activity enzyme_dupnoneed>]} : (f64, f64) -> f64
  return %a, %b : f64, f64
}
