// RUN: enzyme-opt %s --split-input-file --enzyme-lower-to-llvm --verify-diagnostics

func.func @f(%v: vector<2x[4]xf64>, %i: index) -> vector<[4]xf64> {
  // expected-error @+1 {{cannot compile 'vector.extract' on these types}}
  %row = vector.extract %v[%i] : vector<[4]xf64> from vector<2x[4]xf64>
  return %row : vector<[4]xf64>
}

// -----

func.func @f() -> memref<4xf64, affine_map<(i) -> (i mod 2)>> {
  // expected-error @+1 {{needs a strided layout}}
  %m = memref.alloc() : memref<4xf64, affine_map<(i) -> (i mod 2)>>
  return %m : memref<4xf64, affine_map<(i) -> (i mod 2)>>
}

// -----

// expected-error @+1 {{a function that takes a stack or slot needs a body}}
func.func private @f(!enzyme.Cache<f64>)

// -----

func.func @f(%x: f64) {
  cf.br ^make
^make:
  %s = "enzyme.init"() : () -> !enzyme.Cache<f64>
  cf.br ^use
^use:
  // expected-error @+1 {{died at the end of the block that made it}}
  "enzyme.push"(%s, %x) : (!enzyme.Cache<f64>, f64) -> ()
  return
}
