// Text that is not an enzyme op, and dialects that are not known.
// RUN: enzyme-opt %s --split-input-file --verify-diagnostics

func.func @main(%x: f64) {
  // expected-error @+1 {{unknown op 'enzyme.fwdiff'; did you mean 'enzyme.fwddiff'?}}
  enzyme.fwdiff @f(%x) : (f64) -> ()
  return
}

// -----

func.func @main(%x: f64) {
  // expected-error @+1 {{unknown op 'enzyme.nothing'}}
  "enzyme.nothing"(%x) : (f64) -> ()
  return
}

// -----

func.func @main(%x: f64) {
  // expected-error @+1 {{'enzyme.broadcast' has only the generic form}}
  %0 = enzyme.broadcast %x : f64
  return
}

// -----

func.func @main(%x: f64) {
  // expected-error @+1 {{expected a function, such as @f}}
  enzyme.fwddiff f(%x) : (f64) -> ()
  return
}

// -----

func.func @main(%x: f64) {
  // expected-error @+1 {{expected '('}}
  enzyme.batch @f %x : (f64) -> ()
  return
}

// -----

func.func @main(%x: f64) {
  // expected-error @+1 {{this '(' is never closed}}
  enzyme.batch @f(%x : (f64) -> ()
  return
}

// -----

func.func @main(%x: f64) {
  // expected-error @+1 {{expected an item before ','}}
  enzyme.batch @f(%x) {a,, b} : (f64) -> ()
  return
}

// -----

func.func @main(%x: f64) {
  // expected-error @+1 {{expected an item after ','}}
  enzyme.batch @f(%x) {a,} : (f64) -> ()
  return
}

// -----

func.func @main(%x: f64, %m: memref<4xf64>, %i: index) {
  // expected-error @+1 {{expected the ordering: one of not_atomic,}}
  %0 = enzyme.atomic_rmw addf %x, %m[%i] : (f64, memref<4xf64>) -> f64
  return
}

// -----

func.func @main(%x: f64) {
  // expected-error @+1 {{op 'other.op' is of an unknown dialect; --allow-unregistered-dialect lets it pass}}
  "other.op"(%x) : (f64) -> ()
  return
}

// -----

func.func @main(%x: f64) {
  // expected-error @+1 {{unknown dialect 'other'}}
  %0 = math.sin %x {a = #other.thing<1>} : f64
  return
}
