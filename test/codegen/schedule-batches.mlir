// RUN: enzyme-opt %s --enzyme-schedule-batches | FileCheck %s --check-prefixes=CHECK,CPU
// RUN: enzyme-opt %s --enzyme-attach-target=machine=cuda --enzyme-schedule-batches \
// RUN:   | FileCheck %s --check-prefixes=CHECK,GRID

func.func private @f(%x: f64) -> f64 {
  return %x : f64
}

// CHECK-LABEL: func.func @short(
// CPU-NOT: enzyme.{{as_loops|loop_if_small}}
// GRID: enzyme.as_loops
func.func @short(%x: tensor<8xf64>) -> tensor<8xf64> {
  %y = enzyme.batch @f(%x) {batch_shape = array<i64: 8>} : (tensor<8xf64>) -> tensor<8xf64>
  return %y : tensor<8xf64>
}

// CHECK-LABEL: func.func @long(
// CPU: enzyme.loop_if_small = 32
// GRID: enzyme.as_loops
func.func @long(%x: tensor<100xf64>) -> tensor<100xf64> {
  %y = enzyme.batch @f(%x) {batch_shape = array<i64: 100>} : (tensor<100xf64>) -> tensor<100xf64>
  return %y : tensor<100xf64>
}
