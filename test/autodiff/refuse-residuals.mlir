// RUN: enzyme-opt %s --enzyme-refuse-residuals --split-input-file --verify-diagnostics | FileCheck %s

// CHECK-LABEL: func.func private @fallback(
// CHECK: %[[IS_APART:.*]] = arith.cmpi eq, %arg0, %true
// CHECK: cf.assert %[[IS_APART]], "cannot sum many 16-bit derivatives on a GPU
// CHECK-NEXT: math.sin
// CHECK-NEXT: return
func.func private @fallback(%apart: i1, %x: f32) -> f32 attributes {enzyme.generated} {
  %y = scf.if %apart -> f32 {
    %fast = math.sin %x : f32
    scf.yield %fast : f32
  } else {
    %table = memref.alloc() {enzyme.residuals = true} : memref<memref<?x3xi64>>
    scf.yield %x : f32
  }
  return %y : f32
}

// -----

func.func private @needed() attributes {enzyme.generated} {
  // expected-error @+1 {{cannot sum many 16-bit derivatives on a GPU}}
  %table = memref.alloc() {enzyme.residuals = false} : memref<memref<?x3xi64>>
  return
}
