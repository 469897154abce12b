// RUN: enzyme-opt %s --enzyme-parallelize-batches | FileCheck %s

// No vector holds these elements, so an iteration takes one.
// CHECK-LABEL: func.func @batch(
// CHECK: %[[M:.*]] = memref.alloc(%{{.*}}) {enzyme.moved} : memref<?xcomplex<f64>>
// CHECK: scf.for %[[I:.*]] = {{[^i]*}} {
// CHECK: memref.store %{{.*}}, %[[M]][%[[I]]]
// CHECK-NEXT: } {enzyme.independent
// CHECK-NEXT: enzyme.read{{.*}}%[[M]]{{.*}}enzyme.moved
func.func @batch(%x: tensor<?xcomplex<f64>>, %n: index) -> tensor<?xcomplex<f64>> {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %empty = tensor.empty(%n) : tensor<?xcomplex<f64>>
  %r = scf.for %i = %c0 to %n step %c1 iter_args(%t = %empty) -> tensor<?xcomplex<f64>> {
    %a = tensor.extract %x[%i] : tensor<?xcomplex<f64>>
    %u = tensor.insert %a into %t[%i] : tensor<?xcomplex<f64>>
    scf.yield %u : tensor<?xcomplex<f64>>
  } {enzyme.lane_by_lane}
  return %r : tensor<?xcomplex<f64>>
}

// An element that has an effect keeps its turn.
// CHECK-LABEL: func.func @ordered(
// CHECK: tensor.insert
// CHECK-NOT: enzyme.independent
func.func @ordered(%last: memref<index>, %init: tensor<?xindex>, %n: index) -> tensor<?xindex> {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %r = scf.for %i = %c0 to %n step %c1 iter_args(%t = %init) -> tensor<?xindex> {
    memref.store %i, %last[] : memref<index>
    %u = tensor.insert %i into %t[%i] : tensor<?xindex>
    scf.yield %u : tensor<?xindex>
  } {enzyme.lane_by_lane}
  return %r : tensor<?xindex>
}

// CHECK-LABEL: func.func @tiles(
// CHECK-SAME: %[[T:.*]]: tensor<64x64xf64>
// CHECK: %[[M:.*]] = memref.alloc()
// CHECK: enzyme.write{{.*}}%[[T]], %[[M]]
// CHECK-COUNT-2: scf.for
// CHECK: tensor.extract_slice %[[T]]
// CHECK: memref.subview %[[M]]
// CHECK-NEXT: enzyme.write
// CHECK-COUNT-2: } {enzyme.independent}
func.func @tiles(%t: tensor<64x64xf64>) -> tensor<64x64xf64> {
  %r = scf.forall (%i, %j) = (0, 0) to (64, 64) step (8, 8) shared_outs(%o = %t) -> tensor<64x64xf64> {
    %a = tensor.extract_slice %o[%i, %j] [8, 8] [1, 1] : tensor<64x64xf64> to tensor<8x8xf64>
    %b = arith.negf %a : tensor<8x8xf64>
    scf.forall.in_parallel {
      tensor.parallel_insert_slice %b into %o[%i, %j] [8, 8] [1, 1]
          : tensor<8x8xf64> into tensor<64x64xf64>
    }
  }
  return %r : tensor<64x64xf64>
}
