// RUN: enzyme-opt %s --enzyme-lower-to-llvm --verify-diagnostics

func.func private @__enzyme_autodiff(f64) -> f64

func.func @f(%x: f64) -> f64 {
  // expected-error @+1 {{calls of @__enzyme_autodiff are not supported}}
  %y = call @__enzyme_autodiff(%x) : (f64) -> f64
  return %y : f64
}
