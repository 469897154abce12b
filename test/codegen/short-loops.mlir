// RUN: enzyme-opt %s --enzyme-attach-target='vector-bits=512 registers=32' --enzyme-lower-to-llvm | FileCheck %s
// RUN: enzyme-opt %s --enzyme-attach-target='vector-bits=256' --enzyme-vectorize-short-loops --enzyme-strip-mine-lanes | FileCheck %s --check-prefix=STAGES

// STAGES-LABEL: func.func @rotate(
// STAGES: vector.shuffle {{.*}} [1, 2, 3, 4, 5, 6, 7, 0]
// STAGES-LABEL: func.func @strips(
// STAGES-COUNT-3: arith.negf {{.*}} : vector<4xf64>

// CHECK-LABEL: llvm.func @rotate(
// CHECK: llvm.shufflevector {{.*}} [1, 2, 3, 4, 5, 6, 7, 0] : vector<8xf64>
// CHECK: llvm.fmul {{.*}} : vector<8xf64>
// CHECK: llvm.store {{.*}} : vector<8xf64>
// CHECK-NOT: llvm.store
func.func @rotate(%x: memref<8xf64>, %y: memref<8xf64> {llvm.noalias}) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c8 = arith.constant 8 : index
  scf.for %i = %c0 to %c8 step %c1 {
    %next = arith.addi %i, %c1 : index
    %j = arith.remui %next, %c8 : index
    %a = memref.load %x[%j] : memref<8xf64>
    %b = arith.mulf %a, %a : f64
    memref.store %b, %y[%i] : memref<8xf64>
  }
  return
}

// Both loops run on eight lanes, and then both on the other four.
// CHECK-LABEL: llvm.func @strips(
// CHECK: llvm.fmul {{.*}} : vector<8xf64>
// CHECK: llvm.fneg {{.*}} : vector<8xf64>
// CHECK: llvm.fmul {{.*}} : vector<4xf64>
// CHECK: llvm.fneg {{.*}} : vector<4xf64>
func.func @strips(%m: memref<36xf64>, %steps: index) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c3 = arith.constant 3 : index
  %c12 = arith.constant 12 : index
  scf.for %step = %c0 to %steps step %c1 {
    scf.for %i = %c0 to %c3 step %c1 {
      %row = arith.muli %i, %c12 : index
      %a = vector.load %m[%row] : memref<36xf64>, vector<12xf64>
      %b = arith.mulf %a, %a : vector<12xf64>
      vector.store %b, %m[%row] : memref<36xf64>, vector<12xf64>
    }
    scf.for %i = %c0 to %c3 step %c1 {
      %row = arith.muli %i, %c12 : index
      %a = vector.load %m[%row] : memref<36xf64>, vector<12xf64>
      %b = arith.negf %a : vector<12xf64>
      vector.store %b, %m[%row] : memref<36xf64>, vector<12xf64>
    }
  }
  return
}
