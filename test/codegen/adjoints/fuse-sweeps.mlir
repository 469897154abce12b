// RUN: enzyme-opt %s --enzyme-mark-entries --enzyme-check-bounds --enzyme-expand-requests \
// RUN:   --enzyme-fuse-sweeps | FileCheck %s
!v = memref<?xf64>
!i = memref<?xindex>
#const = #enzyme<activity enzyme_const>
#dup = #enzyme<activity enzyme_dup>

// y[i] = (sum of x[column[k]] over a row)^2. The inner adjoint needs the whole sum, but no tape.
// CHECK-LABEL: func.func private @differows(
// CHECK-NOT: memref.alloc
// CHECK: scf.for %[[I:.*]] = %c0
// CHECK: memref.store %{{.*}}, %arg4[%[[I]]]
// CHECK-NEXT: memref.load %arg5[%[[I]]]
func.func private @rows(%start: !i, %column: !i, %x: !v, %y: !v) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %zero = arith.constant 0.0 : f64
  %n = memref.dim %y, %c0 : !v
  scf.for %i = %c0 to %n step %c1 {
    %next = arith.addi %i, %c1 : index
    %from = memref.load %start[%i] : !i
    %to = memref.load %start[%next] : !i
    %sum = scf.for %k = %from to %to step %c1 iter_args(%s = %zero) -> f64 {
      %j = memref.load %column[%k] : !i
      %term = memref.load %x[%j] : !v
      %more = arith.addf %s, %term : f64
      scf.yield %more : f64
    }
    %square = arith.mulf %sum, %sum : f64
    memref.store %square, %y[%i] : !v
  }
  return
}

// y[bin[i]] += x[from[i]], with the bin loaded twice. Its adjoint leaves the shadow of y alone.
// CHECK-LABEL: func.func private @diffehistogram(
// CHECK: scf.for
// CHECK-COUNT-2: memref.store
// CHECK-NEXT: }
// CHECK-NEXT: return
func.func private @histogram(%bin: !i, %from: !i, %x: !v, %y: !v) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %n = memref.dim %bin, %c0 : !i
  scf.for %i = %c0 to %n step %c1 {
    %b = memref.load %bin[%i] : !i
    %old = memref.load %y[%b] : !v
    %j = memref.load %from[%i] : !i
    %term = memref.load %x[%j] : !v
    %new = arith.addf %old, %term : f64
    %again = memref.load %bin[%i] : !i
    memref.store %new, %y[%again] : !v
  }
  return
}

// y[to[i]] = x[from[i]]. The last store to an element gets its seed, so the adjoint runs backwards.
// CHECK-LABEL: func.func private @diffescatter(
// CHECK-COUNT-2: scf.for
func.func private @scatter(%to: !i, %from: !i, %x: !v, %y: !v) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %n = memref.dim %to, %c0 : !i
  scf.for %i = %c0 to %n step %c1 {
    %j = memref.load %from[%i] : !i
    %value = memref.load %x[%j] : !v
    %k = memref.load %to[%i] : !i
    memref.store %value, %y[%k] : !v
  }
  return
}

func.func @main(%a: !i, %b: !i, %x: !v, %dx: !v, %y: !v, %dy: !v) {
  enzyme.autodiff @rows(%a, %b, %x, %dx, %y, %dy)
    {activity = [#const, #const, #dup, #dup], ret_activity = []} : (!i, !i, !v, !v, !v, !v) -> ()
  enzyme.autodiff @histogram(%a, %b, %x, %dx, %y, %dy)
    {activity = [#const, #const, #dup, #dup], ret_activity = []} : (!i, !i, !v, !v, !v, !v) -> ()
  enzyme.autodiff @scatter(%a, %b, %x, %dx, %y, %dy)
    {activity = [#const, #const, #dup, #dup], ret_activity = []} : (!i, !i, !v, !v, !v, !v) -> ()
  return
}
