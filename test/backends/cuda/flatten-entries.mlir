// RUN: enzyme-opt %s --enzyme-flatten-entries | FileCheck %s --implicit-check-not=func.func

// CHECK: func.func @f.entry{{.*}} enzyme.written = array<i64: 1>
// CHECK: scf.for
// CHECK: memref.store
// CHECK: } {enzyme.parallel
func.func @f.entry(%x: memref<9xf64> {llvm.noalias}, %y: memref<9xf64> {llvm.noalias})
    attributes {enzyme.entry = "f"} {
  call @f(%x, %y) : (memref<9xf64>, memref<9xf64>) -> ()
  return
}

func.func private @f(%x: memref<9xf64>, %y: memref<9xf64>) {
  affine.parallel (%i) = (0) to (9) {
    %a = affine.load %x[%i] : memref<9xf64>
    affine.store %a, %y[%i] : memref<9xf64>
  }
  return
}
