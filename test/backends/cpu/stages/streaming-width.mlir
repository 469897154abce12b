// RUN: enzyme-opt %s --enzyme-mark-parallel-accesses --mlir-print-local-scope | FileCheck %s
!v = memref<?xf64>

module attributes {enzyme.target = {
    vector_bits = 512, registers = 32, cache_line_bytes = 64,
    second_level_bytes = 524288, last_level_bytes = 8388608, frame_bytes = 65536, grid = 0}} {

// CHECK-LABEL: func.func @copy(
// CHECK: enzyme.parallel_accesses = {{.*}}width = 4
func.func @copy(%a: !v {llvm.noalias}, %b: !v, %n: index) {
  %c1 = arith.constant 1 : index
  scf.for %i = %c1 to %n step %c1 {
    %x = memref.load %a[%i] : !v
    memref.store %x, %b[%i] : !v
  }
  return
}

// CHECK-LABEL: func.func @computes(
// CHECK: enzyme.parallel_accesses = #llvm.loop_annotation<>
func.func @computes(%a: !v, %n: index) {
  %c1 = arith.constant 1 : index
  scf.for %i = %c1 to %n step %c1 {
    %x = memref.load %a[%i] : !v
    %y = math.exp %x : f64
    memref.store %y, %a[%i] : !v
  }
  return
}

// A width would let LLVM reorder the sum.
// CHECK-LABEL: func.func @ordered_sum(
// CHECK: enzyme.parallel_accesses = #llvm.loop_annotation<>
func.func @ordered_sum(%a: !v, %start: f64, %n: index) -> f64 {
  %c1 = arith.constant 1 : index
  %sum = scf.for %i = %c1 to %n step %c1 iter_args(%s = %start) -> f64 {
    %x = memref.load %a[%i] : !v
    memref.store %start, %a[%i] : !v
    %more = arith.addf %s, %x : f64
    scf.yield %more : f64
  }
  return %sum : f64
}

}
