// RUN: not enzyme-opt %s --split-input-file --verify-diagnostics 2>&1 | FileCheck %s --implicit-check-not=error:

// expected-error-re @below {{unknown op '{{.*}}one'}}
"enzyme.one"() : () -> ()

// -----

"enzyme.two"() : () -> () // expected-error {{unknown op}}

// -----

// expected-note @+1 {{prior use here}}
func.func @main(%x: f64) {
  %0 = math.sin %x : f32
  // expected-error @above {{expects different type}}
  return
}

// -----

// CHECK: mlir:[[@LINE+1]]:1: error: unexpected error: unknown op 'enzyme.three'
"enzyme.three"() : () -> ()

// -----

// CHECK: mlir:[[@LINE+1]]:4: error: expected warning "never" was not produced
// expected-warning {{never}}
func.func private @fine()
