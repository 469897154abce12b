// RUN: enzyme-opt %s --enzyme-attach-target='vector-bits=512 registers=32' \
// RUN:     --enzyme-parallelize-loops --Rpass --verify-diagnostics | FileCheck %s

// A contiguous load is a vector, a uniform one a splat, and a strided store runs lane by lane.
// CHECK-LABEL: func.func @columns(
// CHECK: scf.for %{{.*}} step %c32
// CHECK: scf.for {{.*}} -> (vector<32xf64>)
// CHECK: vector.load %arg0
// CHECK: %[[B:.*]] = memref.load %arg1
// CHECK: vector.broadcast %[[B]]
// CHECK: vector.reduction <add>
// CHECK: memref.store %{{.*}}, %arg2[] {enzyme.reduction}
// CHECK: scf.for %{{.*}} to %c32
// CHECK: memref.store %{{.*}}, %arg3
func.func @columns(%a: memref<?x?xf64>, %b: memref<?xf64>, %total: memref<f64>,
                   %y: memref<?x2xf64>, %n: index) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c99 = arith.constant 99 : index
  %zero = arith.constant 0.0 : f64
  // expected-remark @below {{vectorized outer loop by 32}}
  scf.for %i = %c0 to %n step %c1 {
    %dot = scf.for %j = %c1 to %c99 step %c1 iter_args(%sum = %zero) -> f64 {
      %p = memref.load %a[%j, %i] : memref<?x?xf64>
      %q = memref.load %b[%j] : memref<?xf64>
      %term = arith.mulf %p, %q : f64
      %more = arith.addf %sum, %term : f64
      scf.yield %more : f64
    }
    %old = memref.load %total[] : memref<f64>
    %new = arith.addf %old, %dot fastmath<reassoc> : f64
    memref.store %new, %total[] : memref<f64>
    memref.store %dot, %y[%i, %c0] : memref<?x2xf64>
  }
  return
}

// CHECK-LABEL: func.func @halves(
// CHECK-NOT: vector
func.func @halves(%x: memref<?x?xf16>, %n: index) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  // expected-remark @below {{not vectorized: its iterations differ in a value of type f16}}
  scf.for %i = %c0 to %n step %c1 {
    scf.for %j = %c0 to %n step %c1 {
      %a = memref.load %x[%j, %i] : memref<?x?xf16>
      %b = arith.negf %a : f16
      memref.store %b, %x[%j, %i] : memref<?x?xf16>
    }
  }
  return
}
