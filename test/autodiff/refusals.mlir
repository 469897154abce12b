// RUN: enzyme-opt %s --enzyme-expand --allow-unregistered-dialect --split-input-file --verify-diagnostics

func.func @f(%k: f64, %x: f64) -> f64 {
  // expected-error @below {{no forward rule for 'foo.bar'; operand 1 is active}}
  %y = "foo.bar"(%k, %x) : (f64, f64) -> f64
  return %y : f64
}
func.func @main(%a0: f64, %a1: f64, %a2: f64) {
  %r = enzyme.fwddiff @f(%a0, %a1, %a2) {activity = [#enzyme<activity enzyme_const>, #enzyme<activity enzyme_dup>],
      ret_activity = [#enzyme<activity enzyme_dupnoneed>]} : (f64, f64, f64) -> f64
  return
}

// -----

// A float does not become a constant by hiding in an integer.
func.func @f(%x: f64) -> f64 {
  %bits = arith.bitcast %x : f64 to i64
  %one = arith.constant 1 : i64
  %i = arith.addi %bits, %one : i64
  // expected-error @below {{no reverse rule for 'arith.bitcast'; operand 0 is active}}
  %y = arith.bitcast %i : i64 to f64
  return %y : f64
}
func.func @main(%a0: f64, %a1: f64) {
  %r = enzyme.autodiff @f(%a0, %a1) {activity = [#enzyme<activity enzyme_active>],
      ret_activity = [#enzyme<activity enzyme_activenoneed>]} : (f64, f64) -> f64
  return
}

// -----

// Nor by hiding in a library.
func.func private @put(f64)
func.func private @get() -> f64
func.func @f(%x: f64) -> f64 {
  call @put(%x) : (f64) -> ()
  // expected-error @below {{@get has no body}}
  %y = call @get() : () -> f64
  return %y : f64
}
func.func @main(%a0: f64, %a1: f64) {
  %r = enzyme.fwddiff @f(%a0, %a1) {activity = [#enzyme<activity enzyme_dup>],
      ret_activity = [#enzyme<activity enzyme_dupnoneed>]} : (f64, f64) -> f64
  return
}

// -----

func.func private @f(f64) -> f64
func.func @main(%a0: f64, %a1: f64) {
  // expected-error @below {{needs the body of @f}}
  %r = enzyme.fwddiff @f(%a0, %a1) {activity = [#enzyme<activity enzyme_dup>],
      ret_activity = [#enzyme<activity enzyme_dupnoneed>]} : (f64, f64) -> f64
  return
}

// -----

func.func @f(%x: f64) -> f64 {
  // expected-error @below {{@f leads to an 'enzyme.fwddiff' of itself}}
  %y = enzyme.fwddiff @f(%x, %x) {activity = [#enzyme<activity enzyme_dup>],
      ret_activity = [#enzyme<activity enzyme_dupnoneed>]} : (f64, f64) -> f64
  return %y : f64
}

// -----

func.func @f(%x: f64, %n: index, %k: index) -> f64 {
  // expected-error @below {{enzyme.checkpoint_period must give a number of checkpoints, at least 2}}
  %y = scf.for %i = %k to %n step %k iter_args(%a = %x) -> f64 {
    %s = math.sin %a : f64
    scf.yield %s : f64
  } {enzyme.enable_checkpointing = true, enzyme.binomial_checkpointing}
  return %y : f64
}
func.func @main(%a0: f64, %a1: index, %a2: index, %a3: f64) {
  %r = enzyme.autodiff @f(%a0, %a1, %a2, %a3) {activity = [#enzyme<activity enzyme_active>, #enzyme<activity enzyme_const>, #enzyme<activity enzyme_const>],
      ret_activity = [#enzyme<activity enzyme_activenoneed>]} : (f64, index, index, f64) -> f64
  return
}

// -----

func.func private @log()
func.func @f(%x: f64, %n: index, %k: index) -> f64 {
  // expected-error @below {{cannot checkpoint this loop: it calls a function whose effects are unknown}}
  %y = scf.for %i = %k to %n step %k iter_args(%a = %x) -> f64 {
    func.call @log() : () -> ()
    %s = math.sin %a : f64
    scf.yield %s : f64
  } {enzyme.enable_checkpointing = true}
  return %y : f64
}
func.func @main(%a0: f64, %a1: index, %a2: index, %a3: f64) {
  %r = enzyme.autodiff @f(%a0, %a1, %a2, %a3) {activity = [#enzyme<activity enzyme_active>, #enzyme<activity enzyme_const>, #enzyme<activity enzyme_const>],
      ret_activity = [#enzyme<activity enzyme_activenoneed>]} : (f64, index, index, f64) -> f64
  return
}

// -----

func.func @f(%y: f64, %m: memref<f64>) -> f64 {
  %v = enzyme.ignore_derivatives %m : memref<f64> -> memref<f64>
  // expected-error @below {{may only be read, not used by 'memref.store'}}
  memref.store %y, %v[] : memref<f64>
  return %y : f64
}
func.func @main(%a0: f64, %a1: f64, %a2: memref<f64>) {
  %r = enzyme.fwddiff @f(%a0, %a1, %a2) {activity = [#enzyme<activity enzyme_dup>, #enzyme<activity enzyme_const>],
      ret_activity = [#enzyme<activity enzyme_dupnoneed>]} : (f64, f64, memref<f64>) -> f64
  return
}

// -----

func.func @f(%x: f64, %m: memref<2xf64, strided<[2]>>, %i: index, %j: index) -> f64 {
  memref.store %x, %m[%i] : memref<2xf64, strided<[2]>>
  %y = memref.load %m[%j] : memref<2xf64, strided<[2]>>
  return %y : f64
}
func.func @main(%a0: f64, %a1: f64, %a2: memref<2xf64, strided<[2]>>, %a3: index, %a4: index) {
  // expected-error @below {{an active value passes through argument 1: mark it enzyme_dup}}
  %r = enzyme.fwddiff @f(%a0, %a1, %a2, %a3, %a4) {activity = [#enzyme<activity enzyme_dup>, #enzyme<activity enzyme_const>, #enzyme<activity enzyme_const>, #enzyme<activity enzyme_const>],
      ret_activity = [#enzyme<activity enzyme_dupnoneed>]} : (f64, f64, memref<2xf64, strided<[2]>>, index, index) -> f64
  return
}

// -----

func.func @f(%x: f64, %shift: index) -> f64 {
  %bytes = memref.alloca() : memref<32xi8>
  // expected-error @below {{cannot give 'memref.view' a shadow of width 2}}
  %v = memref.view %bytes[%shift][] : memref<32xi8> to memref<2xf64>
  %rows = memref.expand_shape %v [[0, 1]] output_shape [2, 1] : memref<2xf64> into memref<2x1xf64>
  affine.store %x, %rows[0, 0] : memref<2x1xf64>
  %w = memref.view %bytes[%shift][] : memref<32xi8> to memref<1xf64>
  %y = affine.load %w[0] : memref<1xf64>
  return %y : f64
}
func.func @main(%a0: f64, %a1: tensor<2xf64>, %a2: index) {
  %r = enzyme.fwddiff @f(%a0, %a1, %a2) {activity = [#enzyme<activity enzyme_dup>, #enzyme<activity enzyme_const>],
      ret_activity = [#enzyme<activity enzyme_dupnoneed>], width = 2} : (f64, tensor<2xf64>, index) -> tensor<2xf64>
  return
}

// -----

func.func @f(%x: f64) -> f64 {
  %y = math.sin %x : f64
  return %y : f64
}
func.func @main(%x: tensor<2xf64>) {
  // expected-error @below {{result 0 must be batched}}
  %r = enzyme.batch @f(%x) {batch_shape = array<i64: 2>} : (tensor<2xf64>) -> f64
  return
}

// -----

func.func @f(%x: tuple<f64>) -> tuple<f64> {
  return %x : tuple<f64>
}
func.func @main(%x: tuple<f64>) {
  // expected-error @below {{a value of type tuple<f64> has no derivative}}
  %r = enzyme.fwddiff @f(%x, %x) {activity = [#enzyme<activity enzyme_dup>],
      ret_activity = [#enzyme<activity enzyme_dupnoneed>]} : (tuple<f64>, tuple<f64>) -> tuple<f64>
  return
}

// -----

!filter = tensor<1x3x3x1xf32>
!tiles = tensor<4x4x1x1xf32>
func.func @f(%x: !filter) -> !tiles {
  %empty = tensor.empty() : !tiles
  // expected-error @below {{no reverse rule for 'linalg.winograd_filter_transform'; operand 0 is active}}
  %y = linalg.winograd_filter_transform fmr(F_2_3) ins(%x : !filter) outs(%empty : !tiles) -> !tiles
  return %y : !tiles
}
func.func @main(%x: !filter, %seed: !tiles) {
  %r = enzyme.autodiff @f(%x, %seed) {activity = [#enzyme<activity enzyme_active>],
      ret_activity = [#enzyme<activity enzyme_activenoneed>]} : (!filter, !tiles) -> !filter
  return
}

// -----

func.func @f(%x: f64, %n: index) -> f64 {
  %c1 = arith.constant 1 : index
  // expected-error @below {{enzyme.checkpoint_period may be at most 2147483647}}
  %y = scf.for %i = %c1 to %n step %c1 iter_args(%a = %x) -> f64 {
    %s = math.sin %a : f64
    scf.yield %s : f64
  } {enzyme.enable_checkpointing = true, enzyme.checkpoint_period = 99999999999999999999 : i128}
  return %y : f64
}
func.func @main(%x: f64, %n: index) {
  %r = enzyme.autodiff @f(%x, %n, %x) {activity = [#enzyme<activity enzyme_active>, #enzyme<activity enzyme_const>],
      ret_activity = [#enzyme<activity enzyme_activenoneed>]} : (f64, index, f64) -> f64
  return
}

// -----

func.func @f(%x: f32) -> f32 {
  %c0 = arith.constant 0 : index
  %bytes = memref.alloca() : memref<16xi8>
  %singles = memref.view %bytes[%c0][] : memref<16xi8> to memref<4xf32>
  %pairs = memref.view %bytes[%c0][] : memref<16xi8> to memref<2xf64>
  affine.store %x, %singles[0] : memref<4xf32>
  // expected-error @below {{it reads as f64 what was written as f32}}
  %pair = affine.load %pairs[0] : memref<2xf64>
  affine.store %pair, %pairs[1] : memref<2xf64>
  %y = affine.load %singles[2] : memref<4xf32>
  return %y : f32
}
func.func @main(%x: f32) -> f32 {
  %r = enzyme.autodiff @f(%x, %x) {activity = [#enzyme<activity enzyme_active>],
      ret_activity = [#enzyme<activity enzyme_activenoneed>]} : (f32, f32) -> f32
  return %r : f32
}
