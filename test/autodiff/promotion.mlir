// RUN: enzyme-opt %s --enzyme --split-input-file | FileCheck %s

// The primal stays narrow. The adjoint is carried in f32, and rounded after the loop.

// CHECK-LABEL: func.func private @diffef(
// CHECK: scf.for {{.*}} -> (f16)
// CHECK: arith.addf {{.*}} : f16
// CHECK: scf.for {{.*}} -> (f32)
// CHECK-NOT: arith.truncf
// CHECK: scf.yield
// CHECK: arith.truncf {{.*}} : f32 to f16
func.func @f(%w: f16, %n: index) -> f16 {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %zero = arith.constant 0.0 : f16
  %r = scf.for %i = %c0 to %n step %c1 iter_args(%sum = %zero) -> f16 {
    %next = arith.addf %sum, %w : f16
    scf.yield %next : f16
  }
  return %r : f16
}

func.func @main(%w: f16, %n: index, %seed: f16) -> (f16, f16) {
  %r:2 = enzyme.autodiff @f(%w, %n, %seed) {
    activity = [#enzyme<activity enzyme_active>, #enzyme<activity enzyme_const>],
    ret_activity = [#enzyme<activity enzyme_active>]
  } : (f16, index, f16) -> (f16, f16)
  return %r#0, %r#1 : f16, f16
}

// -----

// A shadow that gets one term for each element needs no wide copy.

// CHECK-LABEL: func.func private @diffef(
// CHECK-NOT: memref.alloc
// CHECK: return
func.func @f(%x: memref<?xbf16>, %n: index) -> bf16 {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %zero = arith.constant 0.0 : bf16
  %r = scf.for %i = %c0 to %n step %c1 iter_args(%sum = %zero) -> bf16 {
    %term = memref.load %x[%i] : memref<?xbf16>
    %next = arith.addf %sum, %term : bf16
    scf.yield %next : bf16
  }
  return %r : bf16
}

func.func @main(%x: memref<?xbf16>, %dx: memref<?xbf16>, %n: index, %seed: bf16) {
  enzyme.autodiff @f(%x, %dx, %n, %seed) {
    activity = [#enzyme<activity enzyme_dup>, #enzyme<activity enzyme_const>],
    ret_activity = [#enzyme<activity enzyme_activenoneed>]
  } : (memref<?xbf16>, memref<?xbf16>, index, bf16) -> ()
  return
}
