// RUN: enzyme-opt %s --enzyme-unroll-coordinates --enzyme-unroll-windows | FileCheck %s
!v = memref<?xf64>
!p = memref<?x2xf64>

// CHECK-LABEL: func.func @window(
// CHECK: scf.for
// CHECK-NOT: scf.for
// CHECK-COUNT-3: memref.store
func.func @window(%d: !v, %g: f64, %n: index) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c3 = arith.constant 3 : index
  scf.for %i = %c0 to %n step %c1 {
    scf.for %k = %c0 to %c3 step %c1 {
      %at = arith.addi %i, %k : index
      %old = memref.load %d[%at] : !v
      %new = arith.addf %old, %g fastmath<reassoc> : f64
      memref.store %new, %d[%at] : !v
    }
  }
  return
}

// A window of two dimensions, on an image.
// CHECK-LABEL: func.func @image(
// CHECK-COUNT-2: scf.for
// CHECK-NOT: scf.for
// CHECK-COUNT-4: memref.store
func.func @image(%d: memref<?x?xf32>, %g: f32, %n: index) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c2 = arith.constant 2 : index
  scf.for %i = %c0 to %n step %c1 {
    scf.for %j = %c0 to %n step %c1 {
      scf.for %p = %c0 to %c2 step %c1 {
        scf.for %q = %c0 to %c2 step %c1 {
          %row = arith.addi %i, %p : index
          %column = arith.addi %j, %q : index
          %old = memref.load %d[%row, %column] : memref<?x?xf32>
          %new = arith.addf %old, %g fastmath<reassoc> : f32
          memref.store %new, %d[%row, %column] : memref<?x?xf32>
        }
      }
    }
  }
  return
}

// The other point of each pair comes from a list of neighbours.
// CHECK-LABEL: func.func @neighbours(
// CHECK-COUNT-2: scf.for
// CHECK-NOT: scf.for
// CHECK-COUNT-2: memref.store
func.func @neighbours(%list: memref<?x?xindex>, %x: !p, %y: !p, %n: index) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c2 = arith.constant 2 : index
  scf.for %i = %c0 to %n step %c1 {
    scf.for %k = %c0 to %n step %c1 {
      %j = memref.load %list[%i, %k] : memref<?x?xindex>
      scf.for %d = %c0 to %c2 step %c1 {
        %a = memref.load %x[%j, %d] : !p
        memref.store %a, %y[%i, %d] : !p
      }
    }
  }
  return
}

// The first nest pairs points. The second repeats a loop over points, which may be threaded.
// CHECK-LABEL: func.func @points(
// CHECK-COUNT-2: scf.for
// CHECK-NOT: scf.for
// CHECK-COUNT-2: memref.store
// CHECK-COUNT-3: scf.for
func.func @points(%x: !p, %y: !p, %n: index) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c2 = arith.constant 2 : index
  scf.for %i = %c0 to %n step %c1 {
    scf.for %j = %c0 to %n step %c1 {
      scf.for %d = %c0 to %c2 step %c1 {
        %a = memref.load %x[%i, %d] : !p
        memref.store %a, %y[%j, %d] : !p
      }
    }
  }
  scf.for %step = %c0 to %n step %c1 {
    scf.for %j = %c0 to %n step %c1 {
      scf.for %d = %c0 to %c2 step %c1 {
        %a = memref.load %x[%j, %d] : !p
        memref.store %a, %y[%j, %d] : !p
      }
    }
  }
  return
}
