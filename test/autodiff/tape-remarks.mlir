// RUN: enzyme-opt %s --enzyme --Rpass -o /dev/null 2>&1 | FileCheck %s --implicit-check-not=taped

#act = #enzyme<activity enzyme_active>
#dup = #enzyme<activity enzyme_dup>
#const = #enzyme<activity enzyme_const>
#seeded = #enzyme<activity enzyme_activenoneed>

func.func @static(%x: f64) -> f64 {
  // CHECK: :[[@LINE+1]]:{{.*}} taped f64 on an indexed tape for the loop at line [[@LINE+1]], 1,600 bytes: it is carried by the loop at line [[@LINE+1]]
  %r = affine.for %i = 0 to 200 iter_args(%p = %x) -> f64 {
    %q = arith.mulf %p, %p : f64
    affine.yield %q : f64
  }
  return %r : f64
}

func.func @in_place(%a: memref<?x?xf32>, %n: index) {
  affine.for %i = 0 to %n {
    affine.for %j = 0 to %n {
      // CHECK: :[[@LINE+1]]:{{.*}} taped f32 on an indexed tape for the loops at lines [[@LINE-2]] and [[@LINE-1]], 4 bytes per iteration: it may be overwritten by the store at line [[@LINE+3]]
      %v = affine.load %a[%i, %j] : memref<?x?xf32>
      %w = arith.mulf %v, %v : f32
      affine.store %w, %a[%i, %j] : memref<?x?xf32>
    }
  }
  return
}

// The partial derivative is saved in place of what it is computed from.
func.func @overlapping(%x: memref<?xf64>, %y: memref<?xf64>, %n: index) {
  affine.for %i = 0 to %n {
    affine.for %j = 0 to affine_map<(i) -> (i)>(%i) {
      %v = affine.load %x[%j] : memref<?xf64>
      // CHECK: :[[@LINE+1]]:{{.*}} taped f64 on an indexed tape for the loops at lines [[@LINE-3]] and [[@LINE-2]], 8 bytes per iteration: it depends on the load at line [[@LINE-1]], whose value may be overwritten by the store at line [[@LINE+2]], if their buffers overlap
      %w = math.sin %v : f64
      affine.store %w, %y[%i] : memref<?xf64>
    }
  }
  return
}

// CHECK: :[[@LINE+1]]:{{.*}} taped f64 on a growing stack, 8 bytes per call of @square: it is an argument, which the reverse sweep is not given
func.func private @square(%x: f64) -> f64 attributes {no_inline} {
  %y = arith.mulf %x, %x : f64
  return %y : f64
}
func.func @calls(%x: f64) -> f64 {
  %y = call @square(%x) : (f64) -> f64
  return %y : f64
}

func.func @checkpointed(%x: f64) -> f64 {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %n = arith.constant 100 : index
  // CHECK-DAG: :[[@LINE+2]]:{{.*}} taped f64 on a growing stack for the loop at line [[@LINE+2]], up to 80 bytes: the reverse sweep runs the loop again from there
  // CHECK-DAG: :[[@LINE+1]]:{{.*}} taped f64 on an indexed tape for the loop at line [[@LINE+1]], 8 bytes per iteration: {{.*}} (one stretch between checkpoints is taped at a time)
  %r = scf.for %i = %c0 to %n step %c1 iter_args(%p = %x) -> f64 {
    %q = arith.mulf %p, %p : f64
    scf.yield %q : f64
  } {enzyme.enable_checkpointing = true}
  return %r : f64
}

#each = affine_map<(i) -> (i)>
func.func @copied(%x: memref<?xf64>) {
  // CHECK: :[[@LINE+1]]:{{.*}} taped tensor<?xf64> as a copy, 8 bytes per element: the buffer may be overwritten by the store at line [[@LINE+1]]
  linalg.generic {indexing_maps = [#each], iterator_types = ["parallel"]} outs(%x : memref<?xf64>) {
  ^bb0(%v: f64):
    %w = arith.mulf %v, %v : f64
    linalg.yield %w : f64
  }
  return
}

// What is reloaded or computed again is not taped.
func.func @reloaded(%x: memref<?xf64>, %zero: f64) -> f64 {
  %r = affine.for %i = 0 to 200 iter_args(%s = %zero) -> f64 {
    %v = affine.load %x[%i] : memref<?xf64>
    %w = math.sin %v : f64
    %t = arith.addf %s, %w : f64
    affine.yield %t : f64
  }
  return %r : f64
}

func.func @main(%x: f64, %n: index, %a: memref<?x?xf32>, %u: memref<?xf64>, %v: memref<?xf64>) -> (f64, f64, f64, f64) {
  %0 = enzyme.autodiff @static(%x, %x) {activity = [#act], ret_activity = [#seeded]} : (f64, f64) -> f64
  %1 = enzyme.autodiff @calls(%x, %x) {activity = [#act], ret_activity = [#seeded]} : (f64, f64) -> f64
  %2 = enzyme.autodiff @checkpointed(%x, %x) {activity = [#act], ret_activity = [#seeded]} : (f64, f64) -> f64
  %3 = enzyme.autodiff @reloaded(%u, %v, %x, %x) {activity = [#dup, #act], ret_activity = [#seeded]}
    : (memref<?xf64>, memref<?xf64>, f64, f64) -> f64
  enzyme.autodiff @in_place(%a, %a, %n) {activity = [#dup, #const], ret_activity = []} : (memref<?x?xf32>, memref<?x?xf32>, index) -> ()
  enzyme.autodiff @overlapping(%u, %v, %u, %v, %n) {activity = [#dup, #dup, #const], ret_activity = []}
    : (memref<?xf64>, memref<?xf64>, memref<?xf64>, memref<?xf64>, index) -> ()
  enzyme.autodiff @copied(%u, %v) {activity = [#dup], ret_activity = []} : (memref<?xf64>, memref<?xf64>) -> ()
  return %0, %1, %2, %3 : f64, f64, f64, f64
}
