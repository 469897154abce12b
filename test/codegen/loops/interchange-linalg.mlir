// RUN: enzyme-opt %s --linalg-generalize-named-ops --enzyme-schedule-linalg --mlir-print-local-scope | FileCheck %s

!m = memref<8x8xf64>
!columns = memref<?x?xf64, strided<[1, ?]>>

// CHECK-LABEL: @column_major(
// CHECK: indexing_maps = [affine_map<(d0, d1) -> (d1, d0)>]
// CHECK: linalg.index 1
func.func @column_major(%m: memref<?x?xindex, strided<[1, ?]>>) {
  linalg.generic {
    indexing_maps = [affine_map<(i, j) -> (i, j)>], iterator_types = ["parallel", "parallel"]
  } outs(%m : memref<?x?xindex, strided<[1, ?]>>) {
  ^bb0(%_: index):
    %i = linalg.index 0 : index
    linalg.yield %i : index
  }
  return
}

// Too small for tiles.
// CHECK-LABEL: @product(
// CHECK: iterator_types = ["parallel", "reduction", "parallel"]
func.func @product(%a: !m, %b: !m, %c: !m) {
  linalg.matmul ins(%a, %b : !m, !m) outs(%c : !m)
  return
}

// CHECK-LABEL: @sums_of_rows(
// CHECK: iterator_types = ["reduction", "parallel"]
func.func @sums_of_rows(%a: !columns, %y: memref<?xf64>) {
  linalg.reduce { arith.addf } ins(%a : !columns) outs(%y : memref<?xf64>) dimensions = [1]
  return
}

// A sum keeps its order, though memory favours the other.
// CHECK-LABEL: @total(
// CHECK: indexing_maps = [affine_map<(d0, d1) -> (d0, d1)>,
func.func @total(%a: !columns, %y: memref<f64>) {
  linalg.reduce { arith.addf } ins(%a : !columns) outs(%y : memref<f64>) dimensions = [0, 1]
  return
}
