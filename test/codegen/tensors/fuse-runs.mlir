// RUN: enzyme-opt %s --linalg-generalize-named-ops --enzyme-fuse-elementwise | FileCheck %s

!v = tensor<?xf64>
!m = tensor<?x?xi32>

// CHECK-LABEL: @diamond(
// CHECK: math.exp
// CHECK-NEXT: arith.addf
// CHECK-NEXT: arith.divf
func.func @diamond(%x: !v, %one: !v, %out: !v) -> !v {
  %a = linalg.exp ins(%x : !v) outs(%out : !v) -> !v
  %b = linalg.add ins(%one, %a : !v, !v) outs(%out : !v) -> !v
  %c = linalg.div ins(%a, %b : !v, !v) outs(%out : !v) -> !v
  return %c : !v
}

// CHECK-LABEL: @two_results(
// CHECK: :2 = linalg.generic
// CHECK: math.sqrt
// CHECK-NEXT: arith.divf
func.func @two_results(%x: !v, %y: !v, %out: !v) -> (!v, !v) {
  %root = linalg.sqrt ins(%x : !v) outs(%out : !v) -> !v
  %ratio = linalg.div ins(%y, %root : !v, !v) outs(%out : !v) -> !v
  return %root, %ratio : !v, !v
}

// CHECK-LABEL: @integers(
// CHECK: arith.subi
// CHECK-NEXT: arith.muli
// CHECK-NEXT: arith.maxsi
func.func @integers(%x: !m, %y: !m, %out: !m) -> !m {
  %d = linalg.sub ins(%x, %y : !m, !m) outs(%out : !m) -> !m
  %p = linalg.mul ins(%d, %y : !m, !m) outs(%out : !m) -> !m
  %r = linalg.max ins(%d, %p : !m, !m) outs(%out : !m) -> !m
  return %r : !m
}

// The first result is needed before the second can be made.
// CHECK-LABEL: @read_between(
// CHECK: linalg.generic
// CHECK: tensor.extract
// CHECK: linalg.generic
func.func @read_between(%x: !v, %i: index, %out: !v) -> (f64, !v) {
  %a = linalg.exp ins(%x : !v) outs(%out : !v) -> !v
  %element = tensor.extract %a[%i] : !v
  %b = linalg.mul ins(%a, %x : !v, !v) outs(%out : !v) -> !v
  return %element, %b : f64, !v
}
