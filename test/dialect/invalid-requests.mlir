// Requests that do not fit their callee.
// RUN: enzyme-opt %s --split-input-file --verify-diagnostics

func.func private @f(f64) -> f64
func.func @main(%x: f64) {
  // expected-error @+1 {{has 1 operand instead of 2; expected the signature (f64, f64) -> f64}}
  %0 = enzyme.autodiff @f(%x) {activity = [#enzyme<activity enzyme_active>], ret_activity = [#enzyme<activity enzyme_activenoneed>]} : (f64) -> f64
  return
}

// -----

func.func private @f(f64) -> f64
func.func @main(%x: f64) {
  // expected-error @+1 {{has 3 operands instead of 2}}
  %0 = enzyme.autodiff @f(%x, %x, %x) {activity = [#enzyme<activity enzyme_active>], ret_activity = [#enzyme<activity enzyme_activenoneed>]} : (f64, f64, f64) -> f64
  return
}

// -----

func.func private @f(f64) -> f64
func.func @main(%x: f64) {
  // expected-error @+1 {{operand 1, a shadow, is f64 instead of tensor<2xf64>; expected the signature (f64, tensor<2xf64>) -> tensor<2xf64>}}
  %0 = enzyme.fwddiff @f(%x, %x) {activity = [#enzyme<activity enzyme_dup>], ret_activity = [#enzyme<activity enzyme_dupnoneed>], width = 2} : (f64, f64) -> f64
  return
}

// -----

func.func private @f(f64) -> f64
func.func @main(%x: f64) {
  // expected-error @+1 {{has 1 result instead of 2}}
  %0 = enzyme.fwddiff @f(%x, %x) {activity = [#enzyme<activity enzyme_dup>], ret_activity = [#enzyme<activity enzyme_dup>]} : (f64, f64) -> f64
  return
}

// -----

func.func private @f(f64) -> f64
func.func @main(%x: f64) {
  // expected-error @+1 {{needs one entry in 'ret_activity' for each result of (f64) -> f64: expected 1, found 0}}
  enzyme.fwddiff @f(%x, %x) {activity = [#enzyme<activity enzyme_dup>], ret_activity = []} : (f64, f64) -> ()
  return
}

// -----

func.func private @f(f64) -> f64
func.func @main(%x: f64) {
  // expected-error @+1 {{needs one entry in 'activity' for each argument}}
  enzyme.fwddiff @f(%x) {activity = [], ret_activity = [#enzyme<activity enzyme_constnoneed>]} : (f64) -> ()
  return
}

// -----

func.func private @f(f64) -> f64
func.func @main(%x: f64) {
  // expected-error @+1 {{marks argument 0 (f64) as enzyme_active, but forward mode has no active values}}
  enzyme.fwddiff @f(%x) {activity = [#enzyme<activity enzyme_active>], ret_activity = [#enzyme<activity enzyme_constnoneed>]} : (f64) -> ()
  return
}

// -----

func.func private @f(f64) -> f64
func.func @main(%x: f64) {
  // expected-error @+1 {{marks result 0 (f64) as enzyme_activenoneed, but forward mode has no active values}}
  enzyme.fwddiff @f(%x) {activity = [#enzyme<activity enzyme_const>], ret_activity = [#enzyme<activity enzyme_activenoneed>]} : (f64) -> ()
  return
}

// -----

func.func private @f(f64) -> f64
func.func @main(%x: f64) {
  // expected-error @+1 {{its gradient would be lost}}
  enzyme.autodiff @f(%x, %x, %x) {activity = [#enzyme<activity enzyme_dup>], ret_activity = [#enzyme<activity enzyme_activenoneed>]} : (f64, f64, f64) -> ()
  return
}

// -----

func.func private @f(memref<4xf64>)
func.func @main(%m: memref<4xf64>) {
  // expected-error @+1 {{memory cannot be active; use enzyme_dup}}
  %0 = enzyme.autodiff @f(%m) {activity = [#enzyme<activity enzyme_active>], ret_activity = []} : (memref<4xf64>) -> memref<4xf64>
  return
}

// -----

func.func private @f(memref<4xf64>)
func.func @main(%m: memref<4xf64>) {
  // expected-error @+1 {{operand 1, a shadow, is memref<4xf64> instead of memref<2x4xf64>}}
  enzyme.fwddiff @f(%m, %m) {activity = [#enzyme<activity enzyme_dup>], ret_activity = [], width = 2} : (memref<4xf64>, memref<4xf64>) -> ()
  return
}

// -----

func.func private @f(memref<4xf64>)
func.func @main(%m: memref<4xf64>, %s: memref<4xf64, strided<[2]>>) {
  // expected-error @+1 {{instead of memref<4xf64>}}
  enzyme.fwddiff @f(%m, %s) {activity = [#enzyme<activity enzyme_dup>], ret_activity = []} : (memref<4xf64>, memref<4xf64, strided<[2]>>) -> ()
  return
}

// -----

llvm.func @f(!llvm.ptr)
func.func @main(%p: !llvm.ptr) {
  // expected-error @+1 {{that type has a shadow only at width 1, not 2}}
  enzyme.fwddiff @f(%p, %p) {activity = [#enzyme<activity enzyme_dup>], ret_activity = [], width = 2} : (!llvm.ptr, !llvm.ptr) -> ()
  return
}

// -----

func.func private @f(tensor<*xf64>)
func.func @main(%t: tensor<*xf64>) {
  // expected-error @+1 {{that type has a shadow only at width 1}}
  enzyme.fwddiff @f(%t, %t) {activity = [#enzyme<activity enzyme_dup>], ret_activity = [], width = 2} : (tensor<*xf64>, tensor<*xf64>) -> ()
  return
}

// -----

func.func private @f(f64) -> f64
func.func @main(%x: f64) {
  // expected-error @+1 {{has width 0; it must be from 1 to 65536}}
  enzyme.fwddiff @f(%x) {activity = [#enzyme<activity enzyme_const>], ret_activity = [#enzyme<activity enzyme_constnoneed>], width = 0} : (f64) -> ()
  return
}

// -----

func.func private @f(f64) -> f64
func.func @main(%x: f64) {
  // expected-error @+1 {{has width 65537}}
  enzyme.fwddiff @f(%x) {activity = [#enzyme<activity enzyme_const>], ret_activity = [#enzyme<activity enzyme_constnoneed>], width = 65537} : (f64) -> ()
  return
}

// -----

func.func private @f(f64) -> f64
func.func @main(%x: f64) {
  // expected-error @+1 {{attribute 'width' must be an integer}}
  enzyme.fwddiff @f(%x) {activity = [#enzyme<activity enzyme_const>], ret_activity = [#enzyme<activity enzyme_constnoneed>], width = 2.0} : (f64) -> ()
  return
}

// -----

func.func private @f(f64) -> f64
func.func @main(%x: f64) {
  // expected-error @+1 {{an integer of at most 64 bits}}
  enzyme.fwddiff @f(%x) {activity = [#enzyme<activity enzyme_const>], ret_activity = [#enzyme<activity enzyme_constnoneed>], width = 2 : i128} : (f64) -> ()
  return
}

// -----

func.func private @f(f64) -> f64
func.func @main(%x: f64) {
  // expected-error @+1 {{attribute 'strong_zero' must be true or false}}
  enzyme.fwddiff @f(%x) {activity = [#enzyme<activity enzyme_const>], ret_activity = [#enzyme<activity enzyme_constnoneed>], strong_zero} : (f64) -> ()
  return
}

// -----

func.func private @f(f64) -> f64
func.func @main(%x: f64) {
  // expected-error @+1 {{has no attribute 'widht'; did you mean 'width'?}}
  enzyme.fwddiff @f(%x) {activity = [#enzyme<activity enzyme_const>], ret_activity = [#enzyme<activity enzyme_constnoneed>], widht = 2} : (f64) -> ()
  return
}

// -----

func.func private @f(f64) -> f64
func.func @main(%x: f64) {
  // expected-error @+1 {{holds #enzyme<activity enzyme_constant>; expected #enzyme<activity X>, with X one of enzyme_const,}}
  enzyme.fwddiff @f(%x) {activity = [#enzyme<activity enzyme_constant>], ret_activity = [#enzyme<activity enzyme_constnoneed>]} : (f64) -> ()
  return
}

// -----

func.func private @f(f64) -> f64
func.func @main(%x: f64) {
  // expected-error @+1 {{requires attribute 'activity'}}
  enzyme.fwddiff @f(%x) : (f64) -> ()
  return
}

// -----

func.func @main(%x: f64) {
  // expected-error @+1 {{'missing' does not name a func.func or llvm.func in this module}}
  enzyme.fwddiff @missing(%x) {activity = [#enzyme<activity enzyme_const>], ret_activity = []} : (f64) -> ()
  return
}

// -----

memref.global @g : memref<f64>
func.func @main(%x: f64) {
  // expected-error @+1 {{'g' does not name a func.func or llvm.func}}
  enzyme.jacobian @g(%x) {activity = [#enzyme<activity enzyme_const>], ret_activity = []} : (f64) -> ()
  return
}

// -----

func.func private @f(f64) -> f64
func.func @main(%x: tensor<4xf64>) {
  // expected-error @+1 {{operand 0 is tensor<4xf64>, neither batched nor the shared f64; expected the signature (tensor<3xf64>) -> tensor<3xf64>}}
  %0 = enzyme.batch @f(%x) {batch_shape = array<i64: 3>} : (tensor<4xf64>) -> tensor<3xf64>
  return
}

// -----

func.func private @f(f64) -> f64
func.func @main(%x: f64) {
  // expected-error @+1 {{has 0 results instead of 1}}
  enzyme.batch @f(%x) {batch_shape = array<i64: 3>} : (f64) -> ()
  return
}

// -----

func.func private @f(f64) -> f64
func.func @main(%x: f64) {
  // expected-error @+1 {{must be free of negative extents}}
  %0 = enzyme.batch @f(%x) {batch_shape = array<i64: -3>} : (f64) -> f64
  return
}

// -----

func.func private @f(f64) -> f64
func.func @main(%x: f64) {
  // expected-error @+1 {{no batched operand to take it from}}
  %0 = enzyme.batch @f(%x) {batch_shape = array<i64: -9223372036854775808>} : (f64) -> tensor<?xf64>
  return
}

// -----

func.func @main(%x: f64) {
  // expected-error @+1 {{expected the signature (f32) -> ()}}
  enzyme.fwddiff_region(%x) {
  ^bb0(%a: f32):
    enzyme.yield
  } attributes {activity = [#enzyme<activity enzyme_const>], ret_activity = []} : (f64) -> ()
  return
}

// -----

func.func @main(%x: f64) {
  // expected-error @+1 {{must end in enzyme.yield}}
  enzyme.fwddiff_region() {
    %0 = math.sin %x : f64
  } attributes {activity = [], ret_activity = []} : () -> ()
  return
}

// -----

func.func @main() {
  // expected-error @+1 {{needs one region}}
  "enzyme.fwddiff_region"() {activity = [], ret_activity = []} : () -> ()
  return
}

// -----

// expected-error @+1 {{a variadic function cannot be differentiated or batched}}
llvm.func @f(i32, ...)
func.func @main(%n: i32) {
  enzyme.fwddiff @f(%n) {activity = [#enzyme<activity enzyme_const>], ret_activity = []} : (i32) -> ()
  return
}
