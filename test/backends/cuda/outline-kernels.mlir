// RUN: enzyme-opt %s --enzyme-outline-kernels --split-input-file | FileCheck %s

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

// -----

// The host adds the integers. One thread takes the exponential, and leaves it in device memory.
// CHECK-LABEL: func.func @serial.entry
// CHECK: %[[SLOT:.*]] = memref.alloc() : memref<f64>
// CHECK: %[[N:.*]] = arith.addi
// CHECK: call @k0_f(%c1{{.*}}, %[[SLOT]])
// CHECK: call @k1_f(%[[N]], {{.*}}, %[[SLOT]], %arg0)
// CHECK: func.func @k0_f({{.*}}enzyme.block_size = 1 :
// CHECK: scf.for
// CHECK-NEXT: memref.load
// CHECK-NEXT: %[[B:.*]] = math.exp
// CHECK-NEXT: memref.store %[[B]], %arg6[]
// CHECK-NEXT: } {enzyme.grid}
// CHECK: func.func @k1_f({{.*}}enzyme.block_size = 128
// CHECK: scf.for
// CHECK-NEXT: memref.load %arg4[]
func.func @serial.entry(%y: memref<?xf64>, %m: index) attributes {enzyme.entry = "f"} {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %a = memref.load %y[%m] : memref<?xf64>
  %b = math.exp %a : f64
  %n = arith.addi %m, %c1 : index
  scf.for %i = %c0 to %n step %c1 {
    memref.store %b, %y[%i] : memref<?xf64>
  } {enzyme.grid}
  return
}
