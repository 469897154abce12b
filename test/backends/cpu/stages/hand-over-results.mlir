// RUN: enzyme-opt %s --enzyme-hand-over-results --split-input-file --verify-diagnostics | FileCheck %s

!large = memref<10000xf64>

// CHECK-LABEL: func.func private @fill(%{{.*}}: f64, %{{.*}}: memref<10000xf64> {llvm.noalias})
// CHECK-NOT:     memref.alloc
func.func private @fill(%x: f64) -> !large {
  %m = memref.alloc() : !large
  linalg.fill ins(%x : f64) outs(%m : !large)
  return %m : !large
}

// The first result is computed in place, even by a callee. The second is the same, and is copied.
// CHECK-LABEL: func.func @static(%{{.*}}: !llvm.ptr) attributes
// CHECK:         %[[OTHER:.*]] = memref.alloc()
// CHECK:         call @fill(%{{.*}}, %[[OTHER]])
// CHECK:         %[[DATA:.*]] = llvm.call @_mlir_enzyme_adopt
// CHECK:         cf.assert
// CHECK:         %[[FILLED:.*]] = call @fill(%{{.*}}, %{{.*}})
// CHECK-NOT:     memref.copy
// CHECK:         llvm.store %[[DATA]]
// CHECK:         memref.copy %[[FILLED]]
// CHECK-NEXT:    return
func.func @static(%frame: !llvm.ptr) -> (memref<100x100xf64>, !large) attributes {
    enzyme.entry = "static", enzyme.entry_type = () -> (tensor<100x100xf64>, tensor<10000xf64>)} {
  %x = arith.constant 1.0 : f64
  %other = call @fill(%x) : (f64) -> !large
  %m = call @fill(%x) : (f64) -> !large
  %square = memref.expand_shape %m [[0, 1]] output_shape [100, 100] : !large into memref<100x100xf64>
  return %square, %m : memref<100x100xf64>, !large
}

// CHECK-LABEL: func.func @dynamic
// CHECK:         memref.extract_strided_metadata
// CHECK:         %[[OWNER:.*]] = llvm.call @_mlir_enzyme_keep
// CHECK:         llvm.store %[[OWNER]]
// CHECK-NEXT:    return
func.func @dynamic(%frame: !llvm.ptr) -> memref<?xf64> attributes {
    enzyme.entry = "dynamic", enzyme.entry_type = () -> tensor<?xf64>} {
  %n = arith.constant 5 : index
  %m = memref.alloc(%n) : memref<?xf64>
  return %m : memref<?xf64>
}

// -----

// expected-error @below {{an entry must return its results as memrefs}}
func.func @too_early(%frame: !llvm.ptr) -> tensor<?xf64> attributes {
    enzyme.entry = "too_early", enzyme.entry_type = () -> tensor<?xf64>} {
  %n = arith.constant 5 : index
  %t = tensor.empty(%n) : tensor<?xf64>
  return %t : tensor<?xf64>
}
