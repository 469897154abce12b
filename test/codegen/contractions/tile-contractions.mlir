// RUN: enzyme-opt %s --enzyme-attach-target='vector-bits=256 registers=16 second-level-bytes=524288' --enzyme-allow-fused-products --enzyme-tile-contractions --Rpass=tiled --verify-diagnostics | FileCheck %s

!v = memref<?xf64>
!m = memref<?x?xf64>
!t = memref<?x?x?xf32>

// Too small for threads, so the kernel stays in its function.
// CHECK-LABEL: @product(
// CHECK: %[[PANEL:.*]] = memref.alloc() : memref<{{.*}}xf64>
// CHECK: vector.store %{{.*}}, %[[PANEL]]
// CHECK: scf.for {{.*}} -> (vector<4xf64>, vector<4xf64>,
// CHECK: vector.load %[[PANEL]]
// CHECK-COUNT-12: arith.addf {{.*}} fastmath<contract> : vector<4xf64>
// CHECK-NOT: vector.masked
// CHECK: memref.dealloc %[[PANEL]]
func.func @product(%a: memref<48x20xf64>, %b: memref<24x20xf64>, %c: memref<48x24xf64>) {
  // expected-remark @+1 {{tiled: 4 x 12 elements of the result stay in registers}}
  linalg.matmul indexing_maps = [affine_map<(i, j, k) -> (i, k)>, affine_map<(i, j, k) -> (j, k)>,
                                 affine_map<(i, j, k) -> (i, j)>]
      ins(%a, %b : memref<48x20xf64>, memref<24x20xf64>) outs(%c : memref<48x24xf64>)
  return
}

// Tables for the rows, of the input and the output, and one for the steps of each input.
// CHECK-LABEL: @convolution(
// CHECK-COUNT-4: memref.alloc({{.*}}) : memref<?xindex>
// CHECK: call @enzyme.task
func.func @convolution(%x: !t, %w: !t, %y: !t) {
  // expected-remark @+1 {{tiled: 4 x 24 elements}}
  linalg.conv_1d_nwc_wcf ins(%x, %w : !t, !t) outs(%y : !t)
  return
}

func.func @shortest_paths(%a: memref<?x?xi32>, %b: memref<?x3xi32>, %c: memref<?x3xi32>) {
  // expected-remark @+1 {{tiled: 8 x 4 elements}}
  linalg.generic {
    indexing_maps = [affine_map<(i, j, k) -> (i, k)>, affine_map<(i, j, k) -> (k, j)>,
                     affine_map<(i, j, k) -> (i, j)>],
    iterator_types = ["parallel", "parallel", "reduction"]
  } ins(%a, %b : memref<?x?xi32>, memref<?x3xi32>) outs(%c : memref<?x3xi32>) {
  ^bb0(%first: i32, %second: i32, %best: i32):
    %both = arith.addi %first, %second : i32
    %next = arith.minsi %best, %both : i32
    linalg.yield %next : i32
  }
  return
}

func.func @sums_in_order(%a: !m, %x: !v, %y: !v) {
  // expected-remark @+1 {{tiled: 8 x 1 sums}}
  linalg.matvec ins(%a, %x : !m, !v) outs(%y : !v)
  return
}

#signal = affine_map<(i, p) -> (i + p)>
#result = affine_map<(i, p) -> (i)>
#filter = affine_map<(i, p) -> (p)>

// The second keeps its plain loops for a filter that is not finite. The third may not be reordered.
// CHECK-LABEL: @adjoints_of_a_filter(
// CHECK: scf.if
// CHECK: call @enzyme.task
// CHECK-COUNT-2: linalg.generic
func.func @adjoints_of_a_filter(%x: !v, %dx: !v, %h: !v, %dh: !v, %dy: !v) {
  // expected-remark @+1 {{x 4 partial sums}}
  linalg.generic {indexing_maps = [#result, #signal, #filter], iterator_types = ["reduction", "parallel"]}
      ins(%dy, %x : !v, !v) outs(%dh : !v) {
  ^bb0(%a: f64, %b: f64, %sum: f64):
    %term = arith.mulf %a, %b : f64
    %next = arith.addf %sum, %term fastmath<reassoc> : f64
    linalg.yield %next : f64
  }
  // expected-remark @+1 {{tiled: 1 x}}
  linalg.generic {indexing_maps = [#result, #filter, #signal], iterator_types = ["reduction", "reduction"]}
      ins(%dy, %h : !v, !v) outs(%dx : !v) {
  ^bb0(%a: f64, %b: f64, %sum: f64):
    %term = arith.mulf %a, %b : f64
    %next = arith.addf %sum, %term fastmath<reassoc,nsz> : f64
    linalg.yield %next : f64
  }
  linalg.generic {indexing_maps = [#result, #filter, #signal], iterator_types = ["reduction", "reduction"]}
      ins(%dy, %h : !v, !v) outs(%dx : !v) {
  ^bb0(%a: f64, %b: f64, %sum: f64):
    %term = arith.mulf %a, %b : f64
    %next = arith.addf %sum, %term : f64
    linalg.yield %next : f64
  }
  return
}

// CHECK-LABEL: @no_reuse(
// CHECK: linalg.generic
func.func @no_reuse(%x: !v, %y: !v, %z: memref<f64>) {
  linalg.dot ins(%x, %y : !v, !v) outs(%z : memref<f64>)
  return
}

// A table of all pairs would outgrow both arrays, so each element of the first gets a pass.
// CHECK-LABEL: @all_pairs(
// CHECK-NOT: memref<?xindex>
// CHECK: scf.for
// CHECK-NOT: memref<?xindex>
// CHECK: call @enzyme.task
func.func @all_pairs(%a: !m, %x: !v, %y: !v) {
  // expected-remark @+1 {{tiled}}
  linalg.generic {
    indexing_maps = [affine_map<(i, k, l) -> (i, k)>, affine_map<(i, k, l) -> (l)>,
                     affine_map<(i, k, l) -> (i)>],
    iterator_types = ["parallel", "reduction", "reduction"]
  } ins(%a, %x : !m, !v) outs(%y : !v) {
  ^bb0(%first: f64, %second: f64, %sum: f64):
    %next = math.fma %first, %second, %sum : f64
    linalg.yield %next : f64
  }
  return
}

// Under 5 positions leave gaps, which the tiles would write, though they may be another thread's.
// CHECK-LABEL: @dilated(
// CHECK: arith.cmpi sge, %{{.*}}, %c5
func.func @dilated(%dy: !v, %h: !v, %dx: !v) {
  // expected-remark @+1 {{tiled}}
  linalg.generic {
    indexing_maps = [#result, #filter, affine_map<(i, p) -> (i + 5 * p)>],
    iterator_types = ["reduction", "reduction"]
  } ins(%dy, %h : !v, !v) outs(%dx : !v) {
  ^bb0(%a: f64, %b: f64, %sum: f64):
    %term = arith.mulf %a, %b : f64
    %next = arith.addf %sum, %term fastmath<reassoc,nsz> : f64
    linalg.yield %next : f64
  }
  return
}
