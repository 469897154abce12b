// RUN: enzyme-opt %s --enzyme-lower-to-llvm='hosted check-bounds' --Rpass=vectorized -o %t 2>&1 \
// RUN:   | FileCheck %s --implicit-check-not=remark:
// RUN: enzyme-opt %s --enzyme-note-source-loops --Rpass | FileCheck %s --check-prefix=NOTED

// NOTED: module attributes {enzyme.source_loops = [
!v = memref<?xf64>

func.func @dot(%x: !v, %y: !v, %n: index) -> f64 {
  %zero = arith.constant 0.0 : f64
  // CHECK: :[[@LINE+2]]:10: remark: not vectorized: a sum {{.*}} without fastmath<reassoc> (in @dot)
  // CHECK: :[[@LINE+1]]:10: remark: vectorized (width {{[0-9]+}}) (in the adjoint, in @gradient)
  %sum = affine.for %i = 0 to %n iter_args(%partial = %zero) -> f64 {
    %a = affine.load %x[%i] : !v
    %b = affine.load %y[%i] : !v
    %product = arith.mulf %a, %b : f64
    %more = arith.addf %partial, %product : f64
    affine.yield %more : f64
  }
  return %sum : f64
}

func.func @gradient(%x: !v, %dx: !v, %y: !v, %n: index, %seed: f64) {
  enzyme.autodiff @dot(%x, %dx, %y, %n, %seed) {
    activity = [#enzyme<activity enzyme_dup>, #enzyme<activity enzyme_const>,
                #enzyme<activity enzyme_const>],
    ret_activity = [#enzyme<activity enzyme_activenoneed>]
  } : (!v, !v, !v, index, f64) -> ()
  return
}

func.func @others(%x: !v, %k: memref<?xindex>, %n: index) {
  // CHECK: :[[@LINE+1]]:3: remark: not vectorized: each iteration needs a value from the one
  affine.for %i = 1 to %n {
    %a = affine.load %x[%i - 1] : !v
    %b = affine.load %x[%i] : !v
    %product = arith.mulf %a, %b : f64
    affine.store %product, %x[%i] : !v
  }
  // CHECK: :[[@LINE+1]]:3: remark: not vectorized: a check or a test of its data may end it early
  affine.for %i = 0 to %n {
    %j = affine.load %k[%i] : memref<?xindex>
    %a = memref.load %x[%j] : !v
    affine.store %a, %x[%i] : !v
  }
  // Nothing is said of a loop that is unrolled, or of one that the copy becomes.
  affine.for %i = 0 to 3 {
    %a = affine.load %x[%i] : !v
    %b = math.erf %a : f64
    affine.store %b, %x[%i] : !v
  }
  %odd = memref.subview %x[1][%n][2] : !v to memref<?xf64, strided<[2], offset: 1>>
  %new = memref.alloc(%n) : !v
  memref.copy %odd, %new : memref<?xf64, strided<[2], offset: 1>> to !v
  memref.copy %new, %x : !v to !v
  return
}

func.func @rows(%a: tensor<?x?xf64>, %y: tensor<?xf64>) -> tensor<?xf64> {
  // CHECK: :[[@LINE+1]]:8: remark: not vectorized: a sum {{.*}} (in @rows)
  %r = linalg.reduce {arith.addf} ins(%a : tensor<?x?xf64>) outs(%y : tensor<?xf64>) dimensions = [1]
  return %r : tensor<?xf64>
}

func.func @elementwise(%x: tensor<?xf64>) -> tensor<?xf64> {
  // CHECK: :[[@LINE+1]]:8: remark: vectorized (width {{[0-9]+}}) (in @elementwise)
  %y = math.sin %x : tensor<?xf64>
  return %y : tensor<?xf64>
}
