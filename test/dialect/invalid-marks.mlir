// RUN: enzyme-opt %s --split-input-file --verify-diagnostics --enzyme-expand

func.func @f(%n: index) {
  // expected-error @below {{unknown attribute 'enzyme.enable_checkpoint'; did you mean 'enzyme.enable_checkpointing'?}}
  scf.for %i = %n to %n step %n {
  } {enzyme.enable_checkpoint = true}
  return
}

// -----

// expected-error @below {{unknown attribute 'enzyme.inactive'; did you mean 'enzyme_inactive'?}}
func.func private @g(f64) -> f64 attributes {enzyme.inactive}

// -----

// expected-error @below {{enzyme.enable_checkpointing belongs on a loop, not on 'func.func'}}
func.func private @g(f64) -> f64 attributes {enzyme.enable_checkpointing = true}

// -----

func.func @f(%x: f64) -> f64 {
  // expected-error @below {{enzyme_inactive belongs on a function or a call, not on 'math.sin'}}
  %y = math.sin %x {enzyme_inactive} : f64
  return %y : f64
}

// -----

// expected-error @below {{enzyme.forward_rule belongs on a 'func.func', not on an argument}}
func.func private @g(f64 {enzyme.forward_rule = @g}) -> f64

// -----

// expected-error @below {{unknown attribute 'enzyme.read_only'; did you mean 'enzyme.readonly'?}}
func.func private @g(memref<f64> {enzyme.read_only})

// -----

// expected-error @below {{enzyme.readonly belongs on an argument, not on a result}}
func.func private @g() -> (memref<f64> {enzyme.readonly})

// -----

// Upstream's hints for its tape, and the marks of others, pass.
func.func @f(%n: index {jax.buffer_donor}) attributes {enzymexla.memory_effects = [], mine} {
  scf.for %i = %n to %n step %n {
  } {enzyme.disable_mincut, enzyme.cache_use_tensor, mhlo.frontend_attributes = {}, tag = "a"}
  return
}

// -----

llvm.func @_Z16__enzyme_fwddiffPvz(!llvm.ptr, ...) -> f64
llvm.func @f(%g: !llvm.ptr) -> f64 {
  // expected-error @below {{calls of @_Z16__enzyme_fwddiffPvz are not supported}}
  %y = llvm.call @_Z16__enzyme_fwddiffPvz(%g) vararg(!llvm.func<f64 (ptr, ...)>) : (!llvm.ptr) -> f64
  llvm.return %y : f64
}

// -----

// expected-error @below {{@__enzyme_register_gradient_g is not supported}}
llvm.mlir.global external @__enzyme_register_gradient_g() : !llvm.array<3 x ptr>

// -----

// A declaration that nothing uses, as a header leaves it, asks for nothing.
llvm.func @__enzyme_autodiff(!llvm.ptr, ...) -> f64
