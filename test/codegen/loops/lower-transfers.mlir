// RUN: enzyme-opt %s --enzyme-lower-transfers | FileCheck %s

!strided = memref<?xf64, strided<[3]>>

// CHECK-LABEL: @copies(
// CHECK: linalg.generic {{.*}} ins(%arg0 : {{.*}}) outs(%arg1 :
// CHECK: memref.copy %arg1, %arg2
func.func @copies(%a: !strided, %b: memref<?xf64>, %c: memref<?xf64>) {
  memref.copy %a, %b : !strided to memref<?xf64>
  memref.copy %b, %c : memref<?xf64> to memref<?xf64>
  return
}

// CHECK-LABEL: @transfers(
// CHECK: vector.load {{.*}} vector<4xf64>
// CHECK-COUNT-4: memref.store
// CHECK-NOT: vector.transfer
func.func @transfers(%a: memref<?xf64>, %b: !strided, %i: index, %padding: f64) {
  %v = vector.transfer_read %a[%i], %padding {in_bounds = [true]} : memref<?xf64>, vector<4xf64>
  vector.transfer_write %v, %b[%i] {in_bounds = [true]} : vector<4xf64>, !strided
  return
}

// Bits take a byte each in a buffer, unlike in a vector.
// CHECK-LABEL: @bits(
// CHECK-COUNT-4: memref.store
func.func @bits(%v: vector<4xi1>, %m: memref<?xi1>, %i: index) {
  vector.transfer_write %v, %m[%i] {in_bounds = [true]} : vector<4xi1>, memref<?xi1>
  return
}

// A block is one load and a shuffle, not an op for each element.
// CHECK-LABEL: @transposed(
// CHECK: vector.load {{.*}} vector<6xf64>
// CHECK-NEXT: vector.shuffle {{.*}} [0, 3, 1, 4, 2, 5]
func.func @transposed(%m: memref<2x3xf64>, %padding: f64) -> vector<3x2xf64> {
  %c0 = arith.constant 0 : index
  %v = vector.transfer_read %m[%c0, %c0], %padding {
    in_bounds = [true, true], permutation_map = affine_map<(i, j) -> (j, i)>
  } : memref<2x3xf64>, vector<3x2xf64>
  return %v : vector<3x2xf64>
}
