// Dynamic shapes, slices, padding, reshapes and a lookup by computed indices.
!matrix = tensor<?x?xf64>
#all = affine_map<(i, j) -> (i, j)>
#line = affine_map<(i) -> (i)>
#none = affine_map<(i) -> ()>

func.func @f(%x: !matrix) -> f64 {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %half = arith.constant 0.5 : f64
  %rows = tensor.dim %x, %c0 : !matrix
  %columns = tensor.dim %x, %c1 : !matrix
  %fewer = arith.subi %columns, %c1 : index
  %right = tensor.extract_slice %x[0, 1] [%rows, %fewer] [1, 1] : !matrix to !matrix
  %shifted = tensor.pad %right low[0, 0] high[0, 1] {
  ^bb0(%i: index, %j: index):
    tensor.yield %half : f64
  } : !matrix to !matrix
  %empty = tensor.empty(%rows, %columns) : !matrix
  %mixed = linalg.generic {indexing_maps = [#all, #all], iterator_types = ["parallel", "parallel"]}
      ins(%shifted : !matrix) outs(%empty : !matrix) {
  ^bb0(%a: f64, %unused: f64):
    %i = linalg.index 0 : index
    %j = linalg.index 1 : index
    %k = arith.addi %i, %j : index
    %other = arith.remui %k, %rows : index
    %b = tensor.extract %x[%other, %j] : !matrix
    %c = arith.mulf %a, %b : f64
    linalg.yield %c : f64
  } -> !matrix
  %flat = tensor.collapse_shape %mixed [[0, 1]] : !matrix into tensor<?xf64>
  %start = arith.constant dense<0.0> : tensor<f64>
  %sum = linalg.generic {indexing_maps = [#line, #none], iterator_types = ["reduction"]}
      ins(%flat : tensor<?xf64>) outs(%start : tensor<f64>) {
  ^bb0(%a: f64, %total: f64):
    %term = arith.mulf %a, %a : f64
    %next = arith.addf %total, %term : f64
    linalg.yield %next : f64
  } -> tensor<f64>
  %y = tensor.extract %sum[] : tensor<f64>
  return %y : f64
}
