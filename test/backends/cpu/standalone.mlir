// RUN: enzyme-opt %s --enzyme-lower-to-llvm | FileCheck %s --implicit-check-not=_mlir_ --implicit-check-not=memrefCopy

// The output calls nothing but the C library, and a private function cannot capture those calls.

// CHECK-DAG: llvm.func @aligned_alloc(
// CHECK-DAG: llvm.func @free(!llvm.ptr)
// CHECK-DAG: llvm.func @log1p(f64) -> f64
// CHECK-DAG: llvm.func internal @local.log1p(
func.func private @log1p(%x: f64) -> f64 {
  %y = math.log1p %x : f64
  return %y : f64
}

func.func @f(%x: f64, %a: memref<?xf64, strided<[?]>>, %b: memref<?xf64>) -> f64 {
  %t = "enzyme.read"(%b) : (memref<?xf64>) -> tensor<?xf64>
  memref.copy %a, %b : memref<?xf64, strided<[?]>> to memref<?xf64>
  "enzyme.write"(%t, %a) : (tensor<?xf64>, memref<?xf64, strided<[?]>>) -> ()
  %y = func.call @log1p(%x) : (f64) -> f64
  return %y : f64
}
