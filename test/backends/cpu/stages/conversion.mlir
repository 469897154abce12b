// RUN: enzyme-opt %s --enzyme-avoid-library-names | FileCheck %s --check-prefix=NAMES
// RUN: enzyme-opt %s --enzyme-convert-to-llvm=hosted | FileCheck %s
// RUN: enzyme-opt %s --enzyme-finish-llvm | FileCheck %s --check-prefix=BARE --implicit-check-not=enzyme.

// CHECK: llvm.func @_mlir_memref_to_llvm_aligned_alloc(i64, i64) -> (!llvm.ptr {llvm.noalias})
// BARE: module {
module attributes {enzyme.target = {
    vector_bits = 256, registers = 16, cache_line_bytes = 64,
    second_level_bytes = 524288, last_level_bytes = 8388608, frame_bytes = 65536, grid = 0}} {
  // NAMES: func.func private @local.exp(
  // CHECK: llvm.func internal @exp(
  func.func private @exp() -> memref<4xf64> {
    %new = memref.alloc() : memref<4xf64>
    return %new : memref<4xf64>
  }

  // NAMES: func.func @f(
  // NAMES-NEXT: call @local.exp(
  // CHECK: llvm.func @f(%{{.*}}: !llvm.ptr, %{{.*}}: !llvm.ptr {llvm.noalias}, %{{.*}}: i64)
  // CHECK-SAME: ["prefer-vector-width", "256"]
  func.func @f(%a: memref<f64> {llvm.noalias}) -> memref<4xf64> {
    %new = call @exp() : () -> memref<4xf64>
    return %new : memref<4xf64>
  }

  // The step may be negative, so no address is promised to have only positive terms.
  // CHECK: llvm.func @every(
  // CHECK-NOT: nuw
  func.func @every(%a: memref<?xf64>, %start: index, %step: index, %i: index) -> f64 {
    %view = memref.subview %a[%start] [2] [%step]
      : memref<?xf64> to memref<2xf64, strided<[?], offset: ?>>
    %x = memref.load %view[%i] : memref<2xf64, strided<[?], offset: ?>>
    return %x : f64
  }
}
