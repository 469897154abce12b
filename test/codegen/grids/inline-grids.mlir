// RUN: enzyme-opt %s --enzyme-inline-grids | FileCheck %s --implicit-check-not=func.func

// CHECK: func.func @f
// CHECK: scf.for %[[I:.*]] = %{{.*}} to %arg2
// CHECK-NEXT: %[[B:.*]] = arith.negf %arg1
// CHECK-NEXT: memref.store %[[B]], %arg0[%[[I]]]
// CHECK-NEXT: } {enzyme.grid}
func.func @f(%y: memref<?xf64>, %a: f64, %n: index) {
  call @iteration(%n, %a, %y) : (index, f64, memref<?xf64>) -> ()
  return
}

func.func private @iteration(%i: index, %a: f64, %y: memref<?xf64>) attributes {enzyme.grid} {
  %b = call @helper(%a) : (f64) -> f64
  memref.store %b, %y[%i] : memref<?xf64>
  return
}

func.func private @helper(%a: f64) -> f64 {
  %b = arith.negf %a : f64
  return %b : f64
}
