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

// A view that an inner loop uses is built again, not stored. The first nest uses the result of one
// that is listed after it.
// CHECK-LABEL: func.func @blocks_out_of_order(
// CHECK: linalg.generic
// CHECK: linalg.generic
!row = memref<?xf64, strided<[1], offset: ?>>
func.func @blocks_out_of_order(%a: !m, %c: !m, %n: index, %again: i1) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %one = arith.constant 1.0 : f64
  cf.br ^first
^second:
  scf.for %i = %c0 to %n step %c1 {
    %row = memref.subview %a[%i, 0] [1, %n] [1, 1] : !m to !row
    scf.for %j = %c0 to %n step %c1 {
      scf.for %k = %c0 to %n step %c1 {
        %x = memref.load %row[%k] : !row
        %old = memref.load %c[%i, %j] : !m
        %new = math.fma %x, %count, %old : f64
        memref.store %new, %c[%i, %j] : !m
      }
    }
    scf.for %j = %c0 to %n step %c1 {
      scf.for %k = %c0 to %n step %c1 {
        %at = arith.xori %j, %k : index
        %x = memref.load %row[%at] : !row
        %old = memref.load %c[%i, %j] : !m
        %new = arith.addf %x, %old : f64
        memref.store %new, %c[%i, %j] : !m
      }
    }
  }
  cf.cond_br %again, ^first, ^end
^first:
  %count = scf.for %i = %c0 to %n step %c1 iter_args(%s = %one) -> f64 {
    scf.for %j = %c0 to %n step %c1 {
      scf.for %k = %c0 to %n step %c1 {
        %x = memref.load %a[%k, %j] : !m
        %old = memref.load %c[%i, %j] : !m
        %new = arith.addf %x, %old : f64
        memref.store %new, %c[%i, %j] : !m
      }
    }
    %next = arith.addf %s, %one : f64
    scf.yield %next : f64
  }
  cf.cond_br %again, ^second, ^end
^end:
  return
}

// A factor for each pair (j, k) could take far more room than the buffers, which is tested.
// CHECK-LABEL: func.func @large_temporary(
// CHECK: %[[N:.*]] = arith.maxsi %{{.*}}, %c1 :
// CHECK: %[[ROW:.*]] = arith.muli %[[N]], %[[N]] :
// CHECK: arith.cmpi ule, %[[ROW]],
// CHECK: scf.if
// CHECK: memref.alloc(%{{.*}}, %[[N]], %[[N]])
func.func @large_temporary(%a: !m {llvm.noalias}, %c: !m {llvm.noalias}, %n: index) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  scf.for %i = %c0 to %n step %c1 {
    scf.for %j = %c0 to %n step %c1 {
      scf.for %k = %c0 to %n step %c1 {
        %at = arith.addi %j, %k : index
        %x = memref.load %a[%i, %at] : !m
        %factor = math.exp %x : f64
        scf.for %l = %c0 to %n step %c1 {
          %y = memref.load %a[%k, %l] : !m
          %old = memref.load %c[%i, %l] : !m
          %new = math.fma %factor, %y, %old : f64
          memref.store %new, %c[%i, %l] : !m
        }
      }
    }
  }
  return
}

// This is out of bounds if it runs, but must compile.
// CHECK-LABEL: func.func @before_the_start(
// CHECK: memref.reinterpret_cast {{.*}} strides: [1, -1]
// CHECK: linalg.generic
func.func @before_the_start(%x: memref<?xf64>, %y: memref<?xf64>, %n: index) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  scf.for %i = %c0 to %n step %c1 {
    scf.for %k = %c0 to %n step %c1 {
      %lag = arith.subi %i, %k : index
      %at = arith.subi %lag, %c1 : index
      %term = memref.load %x[%at] : memref<?xf64>
      %old = memref.load %y[%i] : memref<?xf64>
      %new = arith.addf %old, %term : f64
      memref.store %new, %y[%i] : memref<?xf64>
    }
  }
  return
}

// The sum of the whole nest gets a place for each (i, k).
// CHECK-LABEL: func.func @one_sum(
// CHECK: linalg.generic {{.*}}iterator_types = ["parallel", "parallel", "reduction"]
func.func @one_sum(%a: !m, %b: !m, %n: index, %start: f64) -> f64 {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %sum = scf.for %i = %c0 to %n step %c1 iter_args(%s = %start) -> f64 {
    %row = scf.for %k = %c0 to %n step %c1 iter_args(%t = %s) -> f64 {
      %entry = scf.for %j = %c0 to %n step %c1 iter_args(%u = %t) -> f64 {
        %x = memref.load %a[%i, %j] : !m
        %y = memref.load %b[%j, %k] : !m
        %term = arith.mulf %x, %y : f64
        %next = arith.addf %u, %term fastmath<reassoc> : f64
        scf.yield %next : f64
      }
      scf.yield %entry : f64
    }
    scf.yield %row : f64
  }
  return %sum : f64
}
