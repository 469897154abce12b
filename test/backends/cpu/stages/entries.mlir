// RUN: enzyme-opt %s --enzyme-mark-entries | FileCheck %s

// Calls from outside have distinct buffers. Those from inside need not, so they keep the original.
// CHECK: func.func @inner(%{{.*}}: memref<f64>) {
// CHECK: func.func @inner_0(%{{.*}}: memref<f64> {llvm.noalias}) attributes {enzyme.entry = "inner"}
func.func @inner(%a: memref<f64>) {
  return
}

// CHECK: func.func @outer(%{{.*}}: memref<f64> {llvm.noalias}) attributes {enzyme.entry = "outer"}
// CHECK-NEXT: call @inner(
func.func @outer(%a: memref<f64>) {
  call @inner(%a) : (memref<f64>) -> ()
  return
}

// CHECK: func.func @not_for_python(%{{.*}}: i7) {
func.func @not_for_python(%x: i7) {
  return
}
