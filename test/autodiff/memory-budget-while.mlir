// RUN: enzyme-opt %s --enzyme-assign-budgets=bytes=4096 --enzyme-expand-requests | FileCheck %s
// RUN: enzyme-opt %s --enzyme-expand --one-shot-bufferize --convert-linalg-to-loops \
// RUN:   --expand-strided-metadata --lower-affine --convert-scf-to-cf --arith-expand \
// RUN:   --convert-to-llvm --reconcile-unrealized-casts \
// RUN:   | FileCheck %s --check-prefix=STOCK --implicit-check-not=builtin.unrealized
// STOCK: llvm.func @main
// RUN: enzyme-opt %s --enzyme-expand --enzyme-make-entries --enzyme-flatten-entries \
// RUN:   | FileCheck %s --check-prefix=GPU --implicit-check-not=scf.while
// A GPU gets the two sweeps of one version.
// GPU-COUNT-2: scf.while

func.func private @relax(%u: memref<f64>, %tolerance: memref<?xf64>, %n: index) {
  %c0 = arith.constant 0 : index
  %gone = memref.alloc(%n) : memref<?xf64>
  %kept = memref.alloc(%n) : memref<?xf64>
  %swapped = memref.alloc(%n) : memref<?xf64>
  memref.copy %tolerance, %gone : memref<?xf64> to memref<?xf64>
  memref.copy %gone, %kept : memref<?xf64> to memref<?xf64>
  memref.dealloc %gone : memref<?xf64>
  scf.while : () -> () {
    %x = memref.load %u[] : memref<f64>
    %least = memref.load %kept[%c0] : memref<?xf64>
    %more = arith.cmpf ogt, %x, %least : f64
    scf.condition(%more)
  } do {
    %x = memref.load %u[] : memref<f64>
    %y = math.sin %x : f64
    memref.store %y, %u[] : memref<f64>
    scf.yield
  }
  %both = arith.cmpi eq, %n, %c0 : index
  %first = arith.select %both, %kept, %swapped : memref<?xf64>
  %second = arith.select %both, %swapped, %kept : memref<?xf64>
  memref.dealloc %first : memref<?xf64>
  memref.dealloc %second : memref<?xf64>
  return
}
func.func @main(%u: memref<f64> {llvm.noalias}, %du: memref<f64> {llvm.noalias},
                %tolerance: memref<?xf64> {llvm.noalias}, %n: index) {
  enzyme.autodiff @relax(%u, %du, %tolerance, %n) {
    activity = [#enzyme<activity enzyme_dup>, #enzyme<activity enzyme_const>,
                #enzyme<activity enzyme_const>], ret_activity = []
  } : (memref<f64>, memref<f64>, memref<?xf64>, index) -> ()
  return
}

// At half the budget the loop stops, and the gradient starts again from what it was given.
// CHECK-LABEL: func.func private @differelax(
// CHECK: %[[LIMIT:.*]] = arith.constant 256 : index
// CHECK: %[[SAVED:.*]] = "enzyme.read"(%arg0)
// CHECK: memref.alloc
// CHECK-NEXT: %[[KEPT:.*]] = memref.alloc
// CHECK-NEXT: %[[SWAPPED:.*]] = memref.alloc
// CHECK: scf.while
// CHECK: arith.cmpi ult, %{{.*}}, %[[LIMIT]]
// CHECK: %[[OVER:.*]] = arith.cmpi uge, %{{.*}}, %[[LIMIT]]
// CHECK-NEXT: scf.if %[[OVER]] {
// CHECK-NEXT: "enzyme.write"(%[[SAVED]], %arg0)
// CHECK-NEXT: memref.dealloc %[[KEPT]] :
// CHECK-NEXT: memref.dealloc %[[SWAPPED]] :
// CHECK-NEXT: call @relax.derivative
// CHECK-NEXT: } else {
