// RUN: enzyme-opt %s --enzyme-check-attributes=machine=cpu --split-input-file --verify-diagnostics

// expected-error @+1 {{unknown attribute 'enzyme_inactiv'; did you mean 'enzyme_inactive'?}}
func.func private @f(f64) -> f64 attributes {enzyme_inactiv}

// -----

llvm.func @f(%i: i32) {
  // expected-error @+1 {{for the CPU, for its attribute 'roundingmode'}}
  %x = llvm.intr.experimental.constrained.sitofp %i upward ignore : i32 to f32
  llvm.return
}
