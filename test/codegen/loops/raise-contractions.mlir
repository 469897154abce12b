// RUN: enzyme-opt %s --enzyme-raise-contractions | FileCheck %s
!m = memref<?x?xf64>

// A sum in a scalar gets a buffer for a block of rows. The nest stays for small sizes, and for
// buffers that overlap.
// CHECK-LABEL: func.func @scalar_sum(
// CHECK: memref.extract_aligned_pointer_as_index
// CHECK: scf.if
// CHECK: %[[SUMS:.*]] = memref.alloc(%{{.*}}, %{{.*}}) : memref<?x?xf64>
// CHECK: memref.store %{{.*}}, %[[SUMS]]
// CHECK: linalg.generic {{.*}}iterator_types = ["parallel", "parallel", "reduction"]
// CHECK: memref.load %[[SUMS]]
// CHECK-NEXT: math.tanh
// CHECK: memref.dealloc %[[SUMS]]
// CHECK: else
// CHECK: scf.for {{.*}} iter_args
func.func @scalar_sum(%a: !m, %b: !m, %c: !m, %n: index) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %zero = arith.constant 0.0 : f64
  scf.for %i = %c0 to %n step %c1 {
    scf.for %j = %c0 to %n step %c1 {
      %sum = scf.for %k = %c0 to %n step %c1 iter_args(%s = %zero) -> f64 {
        %x = memref.load %a[%i, %k] : !m
        %y = memref.load %b[%j, %k] : !m
        %next = math.fma %x, %y, %s : f64
        scf.yield %next : f64
      }
      %t = math.tanh %sum : f64
      memref.store %t, %c[%i, %j] : !m
    }
  }
  return
}

// Elimination is blocked: the panel stays in loops, and the rest of the matrix follows.
// CHECK-LABEL: func.func @elimination(
// CHECK: arith.minsi %{{.*}}, %c32
// CHECK: arith.divf
// CHECK: linalg.generic {{.*}}iterator_types = ["reduction", "parallel", "parallel"]
// CHECK: else
func.func @elimination(%a: !m, %n: index) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  scf.for %k = %c0 to %n step %c1 {
    %next = arith.addi %k, %c1 : index
    scf.for %i = %next to %n step %c1 {
      %below = memref.load %a[%i, %k] : !m
      %pivot = memref.load %a[%k, %k] : !m
      %factor = arith.divf %below, %pivot : f64
      memref.store %factor, %a[%i, %k] : !m
      scf.for %j = %next to %n step %c1 {
        %above = memref.load %a[%k, %j] : !m
        %old = memref.load %a[%i, %j] : !m
        %term = arith.mulf %factor, %above : f64
        %new = arith.subf %old, %term : f64
        memref.store %new, %a[%i, %j] : !m
      }
    }
  }
  return
}

// A product over (min, +) of static size needs no test, and the time loop stays around it.
// CHECK-LABEL: func.func @shortest_paths(
// CHECK-NOT: scf.if
// CHECK: scf.for
// CHECK-NOT: scf.for
// CHECK: linalg.generic
// CHECK: arith.minimumf
!s = memref<40x40xf32>
func.func @shortest_paths(%a: !s {llvm.noalias}, %c: !s {llvm.noalias}, %n: index) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c40 = arith.constant 40 : index
  scf.for %t = %c0 to %n step %c1 {
    scf.parallel (%i, %j) = (%c0, %c0) to (%c40, %c40) step (%c1, %c1) {
      scf.for %k = %c0 to %c40 step %c1 {
        %x = memref.load %a[%i, %k] : !s
        %y = memref.load %a[%k, %j] : !s
        %old = memref.load %c[%i, %j] : !s
        %path = arith.addf %x, %y : f32
        %new = arith.minimumf %old, %path : f32
        memref.store %new, %c[%i, %j] : !s
      }
    }
  }
  return
}

// Here each factor may have been updated just before.
// CHECK-LABEL: func.func @in_place(
// CHECK-NOT: linalg.generic
func.func @in_place(%a: !m, %n: index) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  scf.for %k = %c0 to %n step %c1 {
    scf.for %i = %c0 to %n step %c1 {
      scf.for %j = %c0 to %n step %c1 {
        %x = memref.load %a[%i, %k] : !m
        %y = memref.load %a[%k, %j] : !m
        %old = memref.load %a[%i, %j] : !m
        %new = math.fma %x, %y, %old : f64
        memref.store %new, %a[%i, %j] : !m
      }
    }
  }
  return
}
