// An error has its place in the file as written, the line, and a caret.
// RUN: not enzyme-opt %s --split-input-file 2>&1 >/dev/null | FileCheck %s --strict-whitespace

func.func @main(%x: f64) {
  // CHECK: diagnostics.mlir:[[@LINE+3]]:39: error: undefined symbol alias id 'b'
  // CHECK-NEXT: {{^}}  %0 = enzyme.concat(%x) <a = ["é", #b]> :
  // CHECK-NEXT: {{^ {38}\^$}}
  %0 = enzyme.concat(%x) <a = ["é", #b]> : (f64) -> tensor<1xf64>
  return
}

// -----

func.func @main(%x: f64) {
  // CHECK: diagnostics.mlir:[[@LINE+1]]:56: error: 'enzyme.extract' op index 7 is out of range
  %0 = enzyme.concat(%x) : (f64) -> tensor<1xf64> %1 = enzyme.extract %0[7] : (tensor<1xf64>) -> f64
  return
}

// -----

// CHECK: diagnostics.mlir:[[@LINE+3]]:17: error: use of value '%x' expects different type
// CHECK: diagnostics.mlir:[[@LINE+1]]:17: note: prior use here
func.func @main(%x: f64) {
  %0 = math.sin %x : f32
  return
}
