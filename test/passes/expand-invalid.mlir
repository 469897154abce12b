// RUN: enzyme-opt %s --enzyme-expand --split-input-file --verify-diagnostics

func.func private @f(f64) -> f64
func.func @main(%x: f64) -> f64 {
  // expected-error @+1 {{'enzyme.jacobian' has no expansion into stock ops}}
  %0 = enzyme.jacobian @f(%x) {activity = [#enzyme<activity enzyme_active>], ret_activity = [#enzyme<activity enzyme_activenoneed>]} : (f64) -> f64
  return %0 : f64
}

// -----

// expected-error @+1 {{'enzyme.fwddiff_region' must be inside a func.func or llvm.func}}
enzyme.fwddiff_region() {
  enzyme.yield
} attributes {activity = [], ret_activity = []} : () -> ()

// -----

func.func @main() {
  enzyme.fwddiff_region() {
    // expected-error @+1 {{does not dominate this use}}
    %a = math.sin %b : f64
    // expected-note @+1 {{operand defined here}}
    %b = math.sin %a : f64
    enzyme.yield
  } attributes {activity = [], ret_activity = []} : () -> ()
  return
}
