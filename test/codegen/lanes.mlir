// RUN: enzyme-opt %s --enzyme-attach-target='vector-bits=512 cache-line-bytes=64' --enzyme-lower-to-llvm | FileCheck %s --implicit-check-not=aligned_alloc
// RUN: enzyme-opt %s --enzyme-expand --canonicalize | enzyme-opt --enzyme-attach-target='vector-bits=512 cache-line-bytes=64' --enzyme-lower-to-llvm | FileCheck %s --implicit-check-not=aligned_alloc

// Lanes stay in vectors through a call, a loop carry and a local buffer, which needs no heap.

!lanes = memref<8x5xf64, strided<[1, 8]>>

// CHECK-LABEL: llvm.func internal @scale(%{{.*}}: vector<8xf64>, %{{.*}}: f64) -> vector<8xf64>
// CHECK: llvm.fmul {{.*}} : vector<8xf64>
func.func private @scale(%t: tensor<8xf64>, %by: f64) -> tensor<8xf64> {
  %b = "enzyme.broadcast"(%by) {shape = array<i64: 8>} : (f64) -> tensor<8xf64>
  %r = arith.mulf %t, %b : tensor<8xf64>
  return %r : tensor<8xf64>
}

// CHECK-LABEL: llvm.func @f(%arg0: !llvm.ptr, %arg1: !llvm.ptr {llvm.noalias},
// CHECK: llvm.alloca {{.*}} {alignment = 64 : i64}
// CHECK: llvm.load {{.*}} -> vector<8xf64>
// CHECK: ^{{.*}}(%{{.*}}: i64, %{{.*}}: vector<8xf64>)
// CHECK: llvm.store {{.*}} : vector<8xf64>
// CHECK: llvm.load {{.*}} -> vector<8xf64>
// CHECK: llvm.call @scale
// CHECK: llvm.store {{.*}} : vector<8xf64>
func.func @f(%m: !lanes {llvm.noalias}, %by: f64, %i: index, %j: index, %n: index) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %first = "enzyme.read"(%m, %i) : (!lanes, index) -> tensor<8xf64>
  %last = scf.for %k = %c0 to %n step %c1 iter_args(%t = %first) -> tensor<8xf64> {
    %raw = memref.alloc() : memref<5x8xf64>
    %local = memref.transpose %raw (a, b) -> (b, a) : memref<5x8xf64> to !lanes
    "enzyme.write"(%t, %local, %i) : (tensor<8xf64>, !lanes, index) -> ()
    %u = "enzyme.read"(%local, %j) : (!lanes, index) -> tensor<8xf64>
    memref.dealloc %local : !lanes
    %v = func.call @scale(%u, %by) : (tensor<8xf64>, f64) -> tensor<8xf64>
    scf.yield %v : tensor<8xf64>
  }
  "enzyme.write"(%last, %m, %j) : (tensor<8xf64>, !lanes, index) -> ()
  return
}
