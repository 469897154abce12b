// RUN: enzyme-opt %s --enzyme-lower-to-nvvm | FileCheck %s

// CHECK: enzyme.launch_plan = {{.*}}k0_gradients
// CHECK: gpu.module @kernels [#nvvm.target<{{.*}}chip = "sm_80"
// CHECK: llvm.func @k0_gradients({{.*}}nvvm.kernel
// CHECK: nvvm.read.ptx.sreg.tid.x
// CHECK: llvm.call @__nv_cos
// CHECK-NOT: nvvm.kernel

func.func private @f(%x: f64) -> f64 {
  %y = math.sin %x : f64
  return %y : f64
}

func.func private @gradient(%x: f64, %dy: f64) -> f64 {
  %dx = enzyme.autodiff @f(%x, %dy) {
    activity = [#enzyme<activity enzyme_active>], ret_activity = [#enzyme<activity enzyme_activenoneed>]
  } : (f64, f64) -> f64
  return %dx : f64
}

func.func @gradients(%x: tensor<1000xf64>, %dy: f64) -> tensor<1000xf64> {
  %dx = enzyme.batch @gradient(%x, %dy) {batch_shape = array<i64: 1000>}
      : (tensor<1000xf64>, f64) -> tensor<1000xf64>
  return %dx : tensor<1000xf64>
}
