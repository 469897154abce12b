// RUN: enzyme-opt %s --enzyme-keep-truncations --canonicalize | FileCheck %s

// CHECK-LABEL: func.func @low_byte(
// CHECK: %[[BYTE:.*]] = arith.trunci {{.*}} : i64 to i8
// CHECK: arith.index_cast %[[BYTE]] : i8 to index
func.func @low_byte(%i: index) -> index {
  %byte = arith.index_cast %i : index to i8
  %back = arith.index_cast %byte : i8 to index
  return %back : index
}
