// RUN: enzyme-opt %s --enzyme-attach-target='vector-bits=256 registers=16' \
// RUN:     --enzyme-parallelize-loops --Rpass --verify-diagnostics | FileCheck %s

!row = memref<?xf64>

// The scratch element is privatized, the shared sum marked, and the carry folded afterwards.
// CHECK-LABEL: func.func @powers(
// CHECK: memref.extract_aligned_pointer_as_index
// CHECK: scf.for %{{.*}} = %{{.*}} to %[[DONE:.*]] step %c196608
// CHECK: %[[TERMS:.*]] = memref.alloc(%[[SIZE:.*]]) : memref<?xf64>
// CHECK: scf.for %{{.*}} = %{{.*}} to %[[SIZE]] step %c16
// CHECK: memref.alloc() : memref<16xf64>
// CHECK: memref.store {{.*}} {enzyme.reduction}
// CHECK: vector.store %{{.*}}, %[[TERMS]]
// CHECK: } {enzyme.independent, enzyme.versioned}
// CHECK: scf.for {{.*}} iter_args
// CHECK-NEXT: memref.load %[[TERMS]]
// CHECK-NEXT: arith.mulf
// CHECK: arith.muli %[[DONE]]
// CHECK: scf.for
func.func @powers(%x: !row, %sums: !row, %n: index, %one: f64) -> f64 {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %scratch = memref.alloca() : memref<f64>
  // expected-remark @below {{vectorized outer loop by 16}}
  %r = scf.for %i = %c0 to %n step %c1 iter_args(%product = %one) -> f64 {
    %a = memref.load %x[%i] : !row
    memref.store %one, %scratch[] : memref<f64>
    scf.for %j = %c0 to %n step %c1 {
      %lower = memref.load %scratch[] : memref<f64>
      %power = arith.mulf %lower, %a : f64
      memref.store %power, %scratch[] : memref<f64>
    }
    %last = memref.load %scratch[] : memref<f64>
    %old = memref.load %sums[%c0] : !row
    %new = arith.addf %old, %last fastmath<reassoc> : f64
    memref.store %new, %sums[%c0] : !row
    %next = arith.mulf %product, %last : f64
    scf.yield %next : f64
  }
  return %r : f64
}

func.func private @unknown()

// CHECK-LABEL: func.func @declined(
// CHECK-NOT: enzyme.
func.func @declined(%x: !row, %m: memref<32x4xf64>, %n: index, %init: f64) -> f64 {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c4 = arith.constant 4 : index
  %c32 = arith.constant 32 : index
  // expected-remark @below {{not threaded: iterations depend on one another through the store at line 57 and the load at line 56}}
  scf.for %i = %c0 to %n step %c1 {
    scf.for %j = %c0 to %i step %c1 {
      %a = memref.load %x[%j] : !row
      memref.store %a, %x[%i] : !row
    }
  }
  // expected-remark @below {{not vectorized: running its iterations in step is estimated}}
  // expected-remark @below {{not threaded: it has too little work}}
  scf.for %i = %c0 to %c32 step %c1 {
    scf.for %j = %c0 to %c4 step %c1 {
      memref.store %init, %m[%i, %j] : memref<32x4xf64>
    }
  }
  // expected-remark @below {{not threaded: the call at line 69 has unknown effects}}
  scf.for %i = %c0 to %n step %c1 {
    func.call @unknown() : () -> ()
  }
  // expected-remark @below {{not threaded: it has no inner loop}}
  scf.for %i = %c0 to %n step %c1 {
    memref.store %init, %x[%i] : !row
  }
  // expected-remark @below {{not threaded: the loop at line 77 needs a value that the loop carries}}
  %r = scf.for %i = %c0 to %n step %c1 iter_args(%outer = %init) -> f64 {
    %s = scf.for %j = %c0 to %n step %c1 iter_args(%inner = %outer) -> f64 {
      %next = math.sin %inner : f64
      scf.yield %next : f64
    }
    scf.yield %s : f64
  }
  return %r : f64
}
