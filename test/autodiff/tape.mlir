// RUN: enzyme-opt %s --enzyme --split-input-file | FileCheck %s

// What the adjoint needs can be reloaded and recomputed: there is no tape, and no forward loop.
// CHECK-LABEL: func.func private @differeload
//   CHECK-NOT:   {{alloc|enzyme.init}}
//       CHECK:   scf.for
//       CHECK:     math.cos
//   CHECK-NOT:   scf.for
//       CHECK:   return
func.func @reload(%x: memref<?xf64>, %n: index) -> f64 {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %zero = arith.constant 0.0 : f64
  %r = scf.for %i = %c0 to %n step %c1 iter_args(%s = %zero) -> f64 {
    %v = memref.load %x[%i] : memref<?xf64>
    %p = arith.mulf %v, %v : f64
    %q = math.sin %p : f64
    %t = arith.addf %s, %q : f64
    scf.yield %t : f64
  }
  return %r : f64
}
func.func @main(%x: memref<?xf64>, %dx: memref<?xf64>, %n: index, %seed: f64) {
  enzyme.autodiff @reload(%x, %dx, %n, %seed) {activity = [#enzyme<activity enzyme_dup>, #enzyme<activity enzyme_const>],
      ret_activity = [#enzyme<activity enzyme_activenoneed>]} : (memref<?xf64>, memref<?xf64>, index, f64) -> ()
  return
}

// -----

// A counted nest gets one tape, allocated before it, and that tape has no lanes.
// CHECK-LABEL: func.func private @diffe4counted
//       CHECK:   %[[TAPE:.*]] = memref.alloc(%{{.*}}, %{{.*}}) : memref<?x?xf64>
//   CHECK-NOT:   {{alloc|enzyme.init}}
//       CHECK:   memref.store %{{.*}}, %[[TAPE]]
//   CHECK-NOT:   {{alloc|enzyme.init}}
//       CHECK:   memref.load %[[TAPE]]
//       CHECK:   memref.dealloc %[[TAPE]]
func.func @counted(%x: f64, %n: index, %m: index) -> f64 {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %r = scf.for %i = %c0 to %n step %c1 iter_args(%a = %x) -> f64 {
    %inner = scf.for %j = %c0 to %m step %c1 iter_args(%b = %a) -> f64 {
      %s = math.sin %b : f64
      %p = arith.mulf %s, %b : f64
      scf.yield %p : f64
    }
    scf.yield %inner : f64
  }
  return %r : f64
}
func.func @main(%x: f64, %n: index, %seeds: tensor<4xf64>) -> tensor<4xf64> {
  %r = enzyme.autodiff @counted(%x, %n, %n, %seeds) {activity = [#enzyme<activity enzyme_active>,
      #enzyme<activity enzyme_const>, #enzyme<activity enzyme_const>], width = 4,
      ret_activity = [#enzyme<activity enzyme_activenoneed>]} : (f64, index, index, tensor<4xf64>) -> tensor<4xf64>
  return %r : tensor<4xf64>
}

// -----

// A while loop gets a stack. Only the outcome of the comparison is saved, not its operands.
// CHECK-LABEL: func.func private @diffegrowing
//       CHECK:   "enzyme.init"() : () -> !enzyme.Cache<i1>
//   CHECK-NOT:   enzyme.init
func.func @growing(%x: f64, %limit: f64) -> f64 {
  %r = scf.while (%a = %x) : (f64) -> f64 {
    %more = arith.cmpf olt, %a, %limit : f64
    scf.condition(%more) %a : f64
  } do {
  ^bb0(%a: f64):
    %b = math.absf %a : f64
    %c = arith.addf %b, %x : f64
    scf.yield %c : f64
  }
  return %r : f64
}
func.func @main(%x: f64, %limit: f64) -> f64 {
  %r = enzyme.autodiff @growing(%x, %limit, %x) {activity = [#enzyme<activity enzyme_active>, #enzyme<activity enzyme_const>],
      ret_activity = [#enzyme<activity enzyme_activenoneed>]} : (f64, f64, f64) -> f64
  return %r : f64
}

// -----

// A store may come between a load and its adjoint only if the two buffers may alias.
// CHECK-LABEL: func.func private @diffesquares(
//       CHECK:   memref.alloc
// CHECK-LABEL: func.func private @diffesquares_distinct(
//   CHECK-NOT:   memref.alloc
//       CHECK:   scf.parallel
//       CHECK:   scf.parallel
func.func @squares(%x: memref<9xf64>, %y: memref<9xf64>) {
  affine.parallel (%i) = (0) to (9) {
    %v = affine.load %x[%i] : memref<9xf64>
    %p = arith.mulf %v, %v : f64
    affine.store %p, %y[%i] : memref<9xf64>
  }
  return
}
func.func @squares_distinct(%x: memref<9xf64>, %y: memref<9xf64>) {
  call @squares(%x, %y) : (memref<9xf64>, memref<9xf64>) -> ()
  return
}
func.func @main(%x: memref<9xf64> {llvm.noalias}, %dx: memref<9xf64> {llvm.noalias},
                %y: memref<9xf64> {llvm.noalias}, %dy: memref<9xf64> {llvm.noalias}) {
  enzyme.autodiff @squares(%x, %dx, %x, %dx) {activity = [#enzyme<activity enzyme_dup>, #enzyme<activity enzyme_dup>],
      ret_activity = []} : (memref<9xf64>, memref<9xf64>, memref<9xf64>, memref<9xf64>) -> ()
  enzyme.autodiff @squares_distinct(%x, %dx, %y, %dy) {activity = [#enzyme<activity enzyme_dup>, #enzyme<activity enzyme_dup>],
      ret_activity = []} : (memref<9xf64>, memref<9xf64>, memref<9xf64>, memref<9xf64>) -> ()
  return
}

// -----

// Every iteration reads one element, so the adjoint must not add to its shadow in parallel.
// CHECK-LABEL: func.func private @diffespread
//       CHECK:   scf.parallel
//   CHECK-NOT:   scf.parallel
//       CHECK:   scf.for
func.func @spread(%x: memref<f64>, %y: memref<9xf64>) {
  affine.parallel (%i) = (0) to (9) {
    %v = affine.load %x[] : memref<f64>
    affine.store %v, %y[%i] : memref<9xf64>
  }
  return
}
func.func @main(%x: memref<f64> {llvm.noalias}, %dx: memref<f64> {llvm.noalias},
                %y: memref<9xf64> {llvm.noalias}, %dy: memref<9xf64> {llvm.noalias}) {
  enzyme.autodiff @spread(%x, %dx, %y, %dy) {activity = [#enzyme<activity enzyme_dup>, #enzyme<activity enzyme_dup>],
      ret_activity = []} : (memref<f64>, memref<f64>, memref<9xf64>, memref<9xf64>) -> ()
  return
}

// -----

// A triangle's tape is indexed by the induction variables. Two triangular loops get a table of rows.
// CHECK-LABEL: func.func private @diffetriangles
//       CHECK:   %[[BOX:.*]] = memref.alloc(%{{.*}}, %{{.*}}) : memref<?x?xf64>
//       CHECK:   scf.for %[[I:.*]] = %c0
//       CHECK:     scf.for %[[J:.*]] = %[[I]]
//       CHECK:       memref.store %{{.*}}, %[[BOX]][%[[I]], %[[J]]]
//       CHECK:   %[[STARTS:.*]] = memref.alloc(%{{.*}}, %{{.*}}) : memref<?x?xindex>
//       CHECK:   %[[TOTAL:.*]] = scf.for
//       CHECK:     memref.store %{{.*}}, %[[STARTS]]
//       CHECK:   memref.alloc(%[[TOTAL]]) : memref<?xf64>
//   CHECK-NOT:   enzyme.push
//       CHECK:   return
#same = affine_map<(i) -> (i)>
func.func @triangles(%x: memref<f64>, %n: index) {
  affine.for %i = 0 to %n {
    affine.for %j = #same(%i) to %n {
      %v = affine.load %x[] : memref<f64>
      %w = math.sin %v : f64
      affine.store %w, %x[] : memref<f64>
    }
  }
  affine.for %i = 0 to %n {
    affine.for %j = 0 to #same(%i) {
      affine.for %k = 0 to #same(%j) {
        %v = affine.load %x[] : memref<f64>
        %w = math.sin %v : f64
        affine.store %w, %x[] : memref<f64>
      }
    }
  }
  return
}
func.func @main(%x: memref<f64>, %dx: memref<f64>, %n: index) {
  enzyme.autodiff @triangles(%x, %dx, %n) {activity = [#enzyme<activity enzyme_dup>, #enzyme<activity enzyme_const>],
      ret_activity = []} : (memref<f64>, memref<f64>, index) -> ()
  return
}

// -----

// A callee pushes one snapshot of the rows that it reads.
// CHECK-LABEL: func.func private @diffecaller
//       CHECK:   "enzyme.init"() : () -> !enzyme.Cache<tensor<4x?xf64>>
//   CHECK-NOT:   Cache<f64>
func.func private @rows(%a: memref<?x?xf64>, %first: index, %n: index, %zero: f64) -> f64 attributes {no_inline} {
  %r = affine.for %i = 0 to %n iter_args(%s = %zero) -> f64 {
    %t = affine.for %k = 0 to 4 iter_args(%p = %s) -> f64 {
      %u = affine.for %j = 0 to %n iter_args(%q = %p) -> f64 {
        %v = affine.load %a[%k + symbol(%first), %j] : memref<?x?xf64>
        %w = math.sin %v : f64
        %next = arith.addf %q, %w : f64
        affine.yield %next : f64
      }
      affine.yield %u : f64
    }
    affine.yield %t : f64
  }
  return %r : f64
}
func.func @caller(%a: memref<?x?xf64>, %first: index, %n: index) {
  %zero = arith.constant 0.0 : f64
  %r = call @rows(%a, %first, %n, %zero) : (memref<?x?xf64>, index, index, f64) -> f64
  memref.store %r, %a[%first, %first] : memref<?x?xf64>
  return
}
func.func @main(%a: memref<?x?xf64>, %da: memref<?x?xf64>, %first: index, %n: index) {
  enzyme.autodiff @caller(%a, %da, %first, %n) {activity = [#enzyme<activity enzyme_dup>, #enzyme<activity enzyme_const>,
      #enzyme<activity enzyme_const>], ret_activity = []} : (memref<?x?xf64>, memref<?x?xf64>, index, index) -> ()
  return
}
