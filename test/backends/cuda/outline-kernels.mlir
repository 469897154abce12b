// RUN: enzyme-opt %s --enzyme-outline-kernels | FileCheck %s

// CHECK: func.func @f.entry
// CHECK: %[[G:.*]] = memref.get_global @global0
// CHECK: call @k0_fill_it(%arg1, %c0{{.*}}, %arg0, %[[G]])
// CHECK: func.func private @k0_fill_it(index, index, f64, memref<2xf64>)
// CHECK: module @device
// CHECK: memref.global @global0 : memref<2xf64> = dense<1.0
// CHECK: func.func @k0_fill_it(%[[N:.*]]: index, %{{.*}}: !llvm.ptr{{.*}}, %{{.*}}: !llvm.ptr
// CHECK-SAME: memref<2xf64> {llvm.noalias}) attributes {enzyme.block_size = 128
// CHECK: scf.for %{{.*}} to %[[N]]
memref.global "private" @"odd name" : memref<2xf64> = dense<1.0>

func.func @f.entry(%a: f64, %n: index) attributes {enzyme.entry = "fill it"} {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %y = memref.get_global @"odd name" : memref<2xf64>
  scf.for %i = %c0 to %n step %c1 {
    memref.store %a, %y[%i] : memref<2xf64>
  } {enzyme.grid}
  return
}
