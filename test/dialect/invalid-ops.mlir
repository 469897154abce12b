// Ops whose operands, results and attributes do not fit each other.
// RUN: enzyme-opt %s --split-input-file --verify-diagnostics

func.func @main(%x: f64) {
  // expected-error @+1 {{'output' must be tensor<2xf64>, not tensor<3xf64>}}
  %0 = "enzyme.broadcast"(%x) {shape = array<i64: 2>} : (f64) -> tensor<3xf64>
  return
}

// -----

func.func @main(%x: f64) {
  // expected-error @+1 {{needs a static 'shape'}}
  %0 = "enzyme.broadcast"(%x) {shape = array<i64: -9223372036854775808>} : (f64) -> tensor<?xf64>
  return
}

// -----

func.func @main(%x: f64, %m: memref<4xf64>, %i: index) {
  // expected-error @+1 {{'input' must be a scalar, a vector or a ranked tensor}}
  %0 = "enzyme.broadcast"(%m) {shape = array<i64: 2>} : (memref<4xf64>) -> tensor<2x4xf64>
  return
}

// -----

func.func @main() {
  // expected-error @+1 {{takes 1 operand, but has 0}}
  %0 = "enzyme.broadcast"() {shape = array<i64: 2>} : () -> tensor<2xf64>
  return
}

// -----

func.func @main(%x: f64, %y: f32) {
  // expected-error @+1 {{'inputs' must be f64, not f32}}
  %0 = enzyme.concat(%x, %y) : (f64, f32) -> tensor<2xf64>
  return
}

// -----

func.func @main() {
  // expected-error @+1 {{takes at least 1 operand}}
  %0 = enzyme.concat() : () -> tensor<0xf64>
  return
}

// -----

func.func @main(%t: tensor<2xf64>) {
  // expected-error @+1 {{index 2 is out of range for tensor<2xf64>}}
  %0 = enzyme.extract %t[2] : (tensor<2xf64>) -> f64
  return
}

// -----

func.func @main(%t: tensor<2xf64>) {
  // expected-error @+1 {{'output' must be f64, not f32}}
  %0 = enzyme.extract %t[1] : (tensor<2xf64>) -> f32
  return
}

// -----

func.func @main(%x: f64, %m: memref<4xf64>, %i: index) {
  // expected-error @+1 {{has more indices than memref<4xf64> has dimensions}}
  %0 = "enzyme.read"(%m, %i, %i) : (memref<4xf64>, index, index) -> tensor<f64>
  return
}

// -----

func.func @main(%t: tensor<2xf64>, %m: memref<4xf64>) {
  // expected-error @+1 {{'value' must be tensor<4xf64>}}
  "enzyme.write"(%t, %m) : (tensor<2xf64>, memref<4xf64>) -> ()
  return
}

// -----

func.func @main() {
  // expected-error @+1 {{'output' must be !enzyme.Cache<type> or !enzyme.Gradient<type>}}
  %0 = "enzyme.init"() : () -> !enzyme.Cache<what>
  return
}

// -----

func.func @main(%x: f64, %s: !enzyme.Cache<f32>) {
  // expected-error @+1 {{'value' must be f32, not f64}}
  "enzyme.push"(%s, %x) : (!enzyme.Cache<f32>, f64) -> ()
  return
}

// -----

func.func @main(%s: !enzyme.Cache<f32>) {
  // expected-error @+1 {{'gradient' must be !enzyme.Gradient<type>}}
  %0 = "enzyme.get"(%s) : (!enzyme.Cache<f32>) -> f32
  return
}

// -----

func.func @main(%x: f64) {
  // expected-error @+1 {{'output' must be f64, not f32}}
  %0 = enzyme.ignore_derivatives %x : f64 -> f32
  return
}

// -----

func.func @main(%x: f64, %m: memref<4xf64>, %i: index) {
  // expected-error @+1 {{has 0 indices instead of 1}}
  %0 = enzyme.atomic_rmw addf %x, %m[] monotonic : (f64, memref<4xf64>) -> f64
  return
}

// -----

func.func @main(%x: f64, %m: memref<4xf64>, %i: index) {
  // expected-error @+1 {{cannot apply addi to f64}}
  %0 = enzyme.atomic_rmw addi %x, %m[%i] monotonic : (f64, memref<4xf64>) -> f64
  return
}

// -----

func.func @main(%x: f64, %m: memref<4xf64>, %i: index) {
  // expected-error @+1 {{attribute 'kind' must be one of 0 (addf)}}
  %0 = "enzyme.atomic_rmw"(%x, %m, %i) {kind = 99, ordering = 2} : (f64, memref<4xf64>, index) -> f64
  return
}

// -----

func.func @main(%x: f64, %m: memref<4xf64>, %i: index) {
  // expected-error @+1 {{needs one map result for each dimension}}
  %0 = enzyme.affine_atomic_rmw addf %x, %m, (affine_map<(d) -> (d, d)>) [%i] : (f64, memref<4xf64>) -> f64
  return
}

// -----

func.func @main() {
  // expected-error @+1 {{must be directly inside enzyme.fwddiff_region or enzyme.autodiff_region}}
  enzyme.yield
  return
}

// -----

func.func @main() {
  // expected-error @+1 {{takes no region}}
  %0 = "enzyme.placeholder"() ({}) : () -> f64
  return
}

// -----

func.func @main() {
  // expected-error @+1 {{'output' must be !enzyme.Cache<type> or !enzyme.Gradient<type>}}
  %0 = "enzyme.init"() : () -> !enzyme.Cache<>
  return
}

// -----

func.func @main(%x: vector<2xf64>, %m: memref<4xvector<2xf64>>, %i: index) {
  // expected-error @+1 {{cannot apply addf to vector<2xf64>}}
  %0 = enzyme.atomic_rmw addf %x, %m[%i] monotonic : (vector<2xf64>, memref<4xvector<2xf64>>) -> vector<2xf64>
  return
}
