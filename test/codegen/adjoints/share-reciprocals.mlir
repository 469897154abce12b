// RUN: enzyme-opt %s --enzyme-share-reciprocals | FileCheck %s
!v = memref<?xf64>

// CHECK-LABEL: func.func @loops(
func.func @loops(%x: !v, %h: f64, %lanes: tensor<4xf64>, %n: index) -> tensor<4xf64>
    attributes {enzyme.generated} {
  %c1 = arith.constant 1 : index
  %four = arith.constant 4.0 : f64
  // CHECK: scf.for
  %last = scf.for %i = %c1 to %n step %c1 iter_args(%t = %lanes) -> tensor<4xf64> {
    %a = memref.load %x[%i] : !v
    // A constant divisor.
    // CHECK: %[[B:.*]] = arith.mulf
    %b = arith.divf %a, %four fastmath<reassoc,nsz,contract> : f64
    // A division of the primal stays, and so does the only one by its divisor.
    // CHECK-NEXT: %[[C:.*]] = arith.divf %[[B]], %arg1 fastmath<reassoc> :
    // CHECK-NEXT: arith.divf %arg1, %[[C]] fastmath
    %c = arith.divf %b, %h fastmath<reassoc> : f64
    %d = arith.divf %h, %c fastmath<reassoc,nsz,contract> : f64
    // A quotient and the derivative of the root under it.
    // CHECK: math.sqrt
    // CHECK-COUNT-1: arith.divf
    // CHECK-NOT: arith.divf
    // CHECK: memref.store
    %root = math.sqrt %d : f64
    %twice = arith.addf %root, %root : f64
    %e = arith.divf %a, %root fastmath<reassoc,nsz,contract> : f64
    %f = arith.divf %e, %twice fastmath<reassoc,nsz,contract> : f64
    memref.store %f, %x[%i] : !v
    // One division for all lanes.
    // CHECK: arith.divf {{.*}} : f64
    // CHECK-NOT: arith.divf
    %wide = "enzyme.broadcast"(%a) {shape = array<i64: 4>} : (f64) -> tensor<4xf64>
    %next = arith.divf %t, %wide fastmath<reassoc,nsz,contract> : tensor<4xf64>
    scf.yield %next : tensor<4xf64>
  }
  return %last : tensor<4xf64>
}
