// RUN: enzyme-opt %s --enzyme-vectorize-outer-loops --Rpass --verify-diagnostics | FileCheck %s

// A contiguous load is a vector, a uniform one a splat, and a strided one runs lane by lane.
// CHECK-LABEL: func.func @columns(
// CHECK: scf.for %{{.*}} step %c4
// CHECK: scf.for {{.*}} -> (vector<4xf64>)
// CHECK: vector.load %arg0
// CHECK: %[[B:.*]] = memref.load %arg1
// CHECK: vector.broadcast %[[B]]
// CHECK: vector.reduction <add>
// CHECK: memref.store %{{.*}}, %arg1[%{{.*}}] {enzyme.reduction}
// CHECK: scf.for %{{.*}} to %c4
// CHECK: memref.store %{{.*}}, %arg2
func.func @columns(%a: memref<?x?xf64>, %b: memref<?xf64>, %y: memref<?x2xf64>, %n: index) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %zero = arith.constant 0.0 : f64
  // expected-remark @below {{vectorized outer loop by 4}}
  scf.for %i = %c0 to %n step %c1 {
    %dot = scf.for %j = %c1 to %n step %c1 iter_args(%sum = %zero) -> f64 {
      %p = memref.load %a[%j, %i] : memref<?x?xf64>
      %q = memref.load %b[%j] : memref<?xf64>
      %term = arith.mulf %p, %q : f64
      %more = arith.addf %sum, %term : f64
      scf.yield %more : f64
    }
    %old = memref.load %b[%c0] : memref<?xf64>
    %new = arith.addf %old, %dot fastmath<reassoc> : f64
    memref.store %new, %b[%c0] {enzyme.reduction} : memref<?xf64>
    memref.store %dot, %y[%i, %c0] : memref<?x2xf64>
  } {enzyme.vectorize = 4}
  return
}

// CHECK-LABEL: func.func @halves(
// CHECK-NOT: vector
func.func @halves(%x: memref<?xf16>, %n: index) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  // expected-remark @below {{not vectorized: its iterations differ in a value of type f16}}
  scf.for %i = %c0 to %n step %c1 {
    %a = memref.load %x[%i] : memref<?xf16>
  } {enzyme.vectorize = 4}
  return
}
