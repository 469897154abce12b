// RUN: enzyme-opt %s --convert-elementwise-to-linalg --enzyme-fuse-elementwise | FileCheck %s

!v = tensor<?xf64>
!m = tensor<?x?xf32>
#i = affine_map<(i) -> (i)>
#ij = affine_map<(i, j) -> (i, j)>
#ji = affine_map<(i, j) -> (j, i)>
#row = affine_map<(i, j) -> (i)>

// CHECK-LABEL: @square(
// CHECK: math.sin
// CHECK-NEXT: arith.mulf
func.func @square(%x: !v, %out: !v) -> !v {
  %a = math.sin %x : !v
  %r = linalg.generic {indexing_maps = [#i, #i, #i], iterator_types = ["parallel"]}
      ins(%a, %a : !v, !v) outs(%out : !v) {
  ^bb0(%p: f64, %q: f64, %_: f64):
    %pq = arith.mulf %p, %q : f64
    linalg.yield %pq : f64
  } -> !v
  return %r : !v
}

// Updates of a fresh result: by a vector, by a transpose and by a broadcast.

// CHECK-LABEL: @second_term(
// CHECK: math.cos
// CHECK-NEXT: arith.addf
func.func @second_term(%x: !v, %y: !v) -> !v {
  %a = math.cos %x : !v
  %r = linalg.generic {indexing_maps = [#i, #i], iterator_types = ["parallel"]}
      ins(%y : !v) outs(%a : !v) {
  ^bb0(%term: f64, %old: f64):
    %new = arith.addf %old, %term : f64
    linalg.yield %new : f64
  } -> !v
  return %r : !v
}

// CHECK-LABEL: @transposed(
// CHECK: math.absf
// CHECK-NEXT: arith.subf
func.func @transposed(%x: !m, %y: !m) -> !m {
  %a = math.absf %x : !m
  %r = linalg.generic {indexing_maps = [#ij, #ji], iterator_types = ["parallel", "parallel"]}
      ins(%y : !m) outs(%a : !m) {
  ^bb0(%term: f32, %old: f32):
    %new = arith.subf %old, %term : f32
    linalg.yield %new : f32
  } -> !m
  return %r : !m
}

// CHECK-LABEL: @clamp_rows(
// CHECK: arith.negf
// CHECK-NEXT: arith.minimumf
func.func @clamp_rows(%x: !m, %limits: tensor<?xf32>) -> !m {
  %a = arith.negf %x : !m
  %r = linalg.generic {indexing_maps = [#row, #ij], iterator_types = ["parallel", "parallel"]}
      ins(%limits : tensor<?xf32>) outs(%a : !m) {
  ^bb0(%limit: f32, %old: f32):
    %new = arith.minimumf %old, %limit : f32
    linalg.yield %new : f32
  } -> !m
  return %r : !m
}
