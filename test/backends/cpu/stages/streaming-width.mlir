// RUN: enzyme-opt %s --enzyme-mark-parallel-accesses --enzyme-convert-to-llvm | FileCheck %s
!v = memref<?xf64>

module attributes {enzyme.target = {
    vector_bits = 512, registers = 32, cache_line_bytes = 64,
    second_level_bytes = 524288, last_level_bytes = 8388608, frame_bytes = 65536, grid = 0}} {

// CHECK: llvm.func @copy({{.*}}"prefer-vector-width", "256"
func.func @copy(%a: !v {llvm.noalias}, %b: !v, %n: index) {
  %c1 = arith.constant 1 : index
  scf.for %i = %c1 to %n step %c1 {
    %x = memref.load %a[%i] : !v
    memref.store %x, %b[%i] : !v
  }
  return
}

// CHECK: llvm.func @computes({{.*}}"prefer-vector-width", "512"
func.func @computes(%a: !v, %n: index) {
  %c1 = arith.constant 1 : index
  scf.for %i = %c1 to %n step %c1 {
    %x = memref.load %a[%i] : !v
    %y = math.exp %x : f64
    memref.store %y, %a[%i] : !v
  }
  return
}

// CHECK: llvm.func @calls_one({{.*}}"prefer-vector-width", "256"
func.func @calls_one(%a: !v, %b: !v, %n: index) {
  call @copy(%a, %b, %n) : (!v, !v, index) -> ()
  return
}

// CHECK: llvm.func @calls_both({{.*}}"prefer-vector-width", "512"
func.func @calls_both(%a: !v, %b: !v, %n: index) {
  call @copy(%a, %b, %n) : (!v, !v, index) -> ()
  call @computes(%a, %n) : (!v, index) -> ()
  return
}

}
