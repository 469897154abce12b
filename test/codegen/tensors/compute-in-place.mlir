// RUN: enzyme-opt %s --linalg-generalize-named-ops --enzyme-compute-in-place | FileCheck %s

!v = tensor<?xf64>
!m = tensor<?x?xf64>

// CHECK-LABEL: @overwrite(
// CHECK: %[[M:.*]] = {{.*}}enzyme.read{{.*}}enzyme.in_place
// CHECK: linalg.generic {{.*}} ins(%arg0 : {{.*}}) outs(%[[M]] :
func.func @overwrite(%x: !v, %m: memref<?xf64>) {
  %r = linalg.exp ins(%x : !v) outs(%x : !v) -> !v
  "enzyme.write"(%r, %m) : (!v, memref<?xf64>) -> ()
  return
}

// CHECK-LABEL: @accumulate(
// CHECK: %[[M:.*]] = {{.*}}enzyme.read{{.*}}enzyme.in_place
// CHECK: linalg.generic {{.*}} outs(%[[M]] :
// CHECK-NEXT: ^bb0(%{{.*}}: f64, %[[X:.*]]: f64, %[[OLD:.*]]: f64)
// CHECK-NEXT: arith.addf %[[OLD]], %[[X]]
func.func @accumulate(%x: !v, %m: memref<?xf64>) {
  %old = "enzyme.read"(%m) : (memref<?xf64>) -> !v
  %r = linalg.add ins(%old, %x : !v, !v) outs(%x : !v) -> !v
  "enzyme.write"(%r, %m) : (!v, memref<?xf64>) -> ()
  return
}

// A reduction needs its start in the buffer first.
// CHECK-LABEL: @product(
// CHECK: enzyme.write{{.*}}%arg2, %arg3
// CHECK: %[[M:.*]] = {{.*}}enzyme.read{{.*}}enzyme.in_place
// CHECK: linalg.generic {{.*}} outs(%[[M]] :
func.func @product(%a: !m, %x: !v, %start: !v, %m: memref<?xf64>) {
  %r = linalg.matvec ins(%a, %x : !m, !v) outs(%start : !v) -> !v
  "enzyme.write"(%r, %m) : (!v, memref<?xf64>) -> ()
  return
}

// CHECK-LABEL: @also_returned(
// CHECK-NOT: enzyme.in_place
func.func @also_returned(%x: !v, %m: memref<?xf64>) -> !v {
  %r = linalg.exp ins(%x : !v) outs(%x : !v) -> !v
  "enzyme.write"(%r, %m) : (!v, memref<?xf64>) -> ()
  return %r : !v
}
