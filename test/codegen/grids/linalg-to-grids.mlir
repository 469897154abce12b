// RUN: enzyme-opt %s --enzyme-attach-target=machine=cuda --enzyme-linalg-to-grids --Rpass \
// RUN:   --verify-diagnostics | FileCheck %s

// CHECK-LABEL: @copy
// CHECK: scf.for
// CHECK: memref.store
// CHECK-NEXT: } {enzyme.grid}
func.func @copy(%x: memref<?xf64>, %y: memref<?xf64>) {
  memref.copy %x, %y : memref<?xf64> to memref<?xf64>
  return
}

// Each thread sums a share of the terms.
// CHECK-LABEL: @sum
// CHECK: scf.for
// CHECK: %[[PART:.*]] = scf.for {{.*}} iter_args
// CHECK: memref.atomic_rmw addf %[[PART]]
// CHECK-NEXT: } {enzyme.grid}
func.func @sum(%x: memref<?xf64>, %y: memref<f64>) {
  linalg.reduce { arith.addf } ins(%x : memref<?xf64>) outs(%y : memref<f64>) dimensions = [0]
  return
}

// CHECK-LABEL: @small
// CHECK: scf.for
// CHECK: memref.store
// CHECK-NEXT: }{{$}}
func.func @small(%a: f64, %y: memref<8xf64>) {
  // expected-remark @below {{not on a grid: 8 iterations are too few for a launch}}
  linalg.fill ins(%a : f64) outs(%y : memref<8xf64>)
  return
}

// CHECK-LABEL: @one_thread
// CHECK: scf.for
// CHECK: memref.store
// CHECK-NEXT: }{{$}}
func.func private @one_thread(%a: f64, %y: memref<?xf64>) {
  linalg.fill ins(%a : f64) outs(%y : memref<?xf64>)
  return
}

// CHECK-LABEL: @one_block
// CHECK: } {enzyme.threads}
func.func private @one_block(%i: index, %a: f64, %y: memref<?xf64>)
    attributes {enzyme.grid, enzyme.blocks} {
  linalg.fill ins(%a : f64) outs(%y : memref<?xf64>)
  return
}
