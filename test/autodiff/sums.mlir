// RUN: enzyme-opt %s --enzyme --split-input-file | FileCheck %s

// One loop runs each iteration and reverses it, with a tape and a scratch buffer for that iteration alone.
// It gives the primal's sum too.
// CHECK-LABEL: func.func private @diffeproducts
//   CHECK-NOT:   memref.alloc
//       CHECK:   %[[SUM:.*]] = scf.for
//       CHECK:     memref.alloc(%{{[^,]*}}) : memref<?xf64>
//       CHECK:     memref.dealloc
//       CHECK:   %[[HALF:.*]] = arith.mulf %[[SUM]]
//       CHECK:   return %[[HALF]]
func.func @products(%x: memref<?x?xf64>) -> f64 {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %half = arith.constant 0.5 : f64
  %n = memref.dim %x, %c0 : memref<?x?xf64>
  %d = memref.dim %x, %c1 : memref<?x?xf64>
  %scratch = memref.alloc(%d) : memref<?xf64>
  %sum = scf.for %i = %c0 to %n step %c1 iter_args(%before = %half) -> f64 {
    scf.for %j = %c0 to %d step %c1 {
      %v = memref.load %x[%i, %j] : memref<?x?xf64>
      memref.store %v, %scratch[%j] : memref<?xf64>
    }
    %product = scf.for %j = %c0 to %d step %c1 iter_args(%p = %half) -> f64 {
      %v = memref.load %scratch[%j] : memref<?xf64>
      %q = arith.mulf %p, %v : f64
      scf.yield %q : f64
    }
    %next = arith.addf %before, %product : f64
    scf.yield %next : f64
  }
  memref.dealloc %scratch : memref<?xf64>
  %y = arith.mulf %sum, %half : f64
  return %y : f64
}
func.func @main(%x: memref<?x?xf64>, %dx: memref<?x?xf64>, %seed: f64) -> f64 {
  %y = enzyme.autodiff @products(%x, %dx, %seed) {activity = [#enzyme<activity enzyme_dup>],
      ret_activity = [#enzyme<activity enzyme_active>]} : (memref<?x?xf64>, memref<?x?xf64>, f64) -> f64
  return %y : f64
}

// -----

// What the iterations read is overwritten later, so they can't run again: a snapshot holds it.
// CHECK-LABEL: func.func private @diffeoverwritten
//       CHECK:   memref.alloc(%{{[^,]*}}) : memref<?xf64>
//       CHECK:   scf.for
func.func @overwritten(%x: memref<?xf64>, %n: index) -> f64 {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %zero = arith.constant 0.0 : f64
  %sum = scf.for %i = %c0 to %n step %c1 iter_args(%before = %zero) -> f64 {
    %more = scf.for %j = %c0 to %n step %c1 iter_args(%partial = %before) -> f64 {
      %back = arith.subi %n, %j : index
      %v = memref.load %x[%back] : memref<?xf64>
      %term = math.sin %v : f64
      %next = arith.addf %partial, %term : f64
      scf.yield %next : f64
    }
    scf.yield %more : f64
  }
  memref.store %zero, %x[%c1] : memref<?xf64>
  return %sum : f64
}
func.func @main(%x: memref<?xf64>, %dx: memref<?xf64>, %n: index, %seed: f64) {
  enzyme.autodiff @overwritten(%x, %dx, %n, %seed) {activity = [#enzyme<activity enzyme_dup>, #enzyme<activity enzyme_const>],
      ret_activity = [#enzyme<activity enzyme_activenoneed>]} : (memref<?xf64>, memref<?xf64>, index, f64) -> ()
  return
}
