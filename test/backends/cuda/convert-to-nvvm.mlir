// RUN: enzyme-opt %s --enzyme-convert-to-nvvm --split-input-file --verify-diagnostics | FileCheck %s

// CHECK: gpu.module @kernels [#nvvm.target<
// CHECK: llvm.func internal @enzyme_atomic_add_f32
// CHECK: llvm.cmpxchg {{.*}} syncscope("device") monotonic monotonic
// CHECK: llvm.func @k({{.*}}) attributes {nvvm.kernel}
// CHECK: llvm.call @__nv_sinf
// CHECK: llvm.call @enzyme_atomic_add_f32
memref.global @sum : memref<f32> = dense<0.0>

func.func @k(%a: f32) attributes {enzyme.block_size = 128} {
  %sum = memref.get_global @sum : memref<f32>
  %b = math.sin %a : f32
  %old = memref.atomic_rmw addf %b, %sum[] : (f32, memref<f32>) -> f32
  return
}

// -----

func.func @k(%a: f32) -> f32 {
  // expected-error @below {{'enzyme.ignore_derivatives' cannot run on a GPU with these types}}
  %b = enzyme.ignore_derivatives %a : f32 -> f32
  return %b : f32
}

// -----

// Only the flag `afn` allows the GPU's reciprocal root, which is an approximation.
// CHECK-LABEL: llvm.func @roots
// CHECK: %[[ROOT:.*]] = llvm.call @__nv_sqrtf(%arg0)
// CHECK: llvm.fdiv %{{.*}}, %[[ROOT]]
// CHECK: llvm.call @__nv_rsqrtf(%arg0)
func.func @roots(%x: f32) -> (f32, f32) {
  %exact = math.rsqrt %x : f32
  %estimate = math.rsqrt %x fastmath<afn> : f32
  return %exact, %estimate : f32, f32
}
