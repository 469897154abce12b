// A dense layer, a softmax-like row reduction, and a callee that returns a tensor.
#all = affine_map<(i, j) -> (i, j)>
#row = affine_map<(i, j) -> (i)>
#none = affine_map<(i, j) -> ()>

func.func private @gram(%x: tensor<3x5xf64>) -> tensor<3x3xf64> {
  %zero = arith.constant 0.0 : f64
  %tall = tensor.empty() : tensor<5x3xf64>
  %xt = linalg.transpose ins(%x : tensor<3x5xf64>) outs(%tall : tensor<5x3xf64>) permutation = [1, 0]
  %square = tensor.empty() : tensor<3x3xf64>
  %zeros = linalg.fill ins(%zero : f64) outs(%square : tensor<3x3xf64>) -> tensor<3x3xf64>
  %g = linalg.matmul ins(%x, %xt : tensor<3x5xf64>, tensor<5x3xf64>)
      outs(%zeros : tensor<3x3xf64>) -> tensor<3x3xf64>
  return %g : tensor<3x3xf64>
}

func.func @f(%x: tensor<3x5xf64>) -> f64 {
  %g = call @gram(%x) : (tensor<3x5xf64>) -> tensor<3x3xf64>
  %low = arith.constant dense<-1.0e9> : tensor<3xf64>
  %peak = linalg.generic {indexing_maps = [#all, #row], iterator_types = ["parallel", "reduction"]}
      ins(%g : tensor<3x3xf64>) outs(%low : tensor<3xf64>) {
  ^bb0(%a: f64, %most: f64):
    %m = arith.maximumf %most, %a : f64
    linalg.yield %m : f64
  } -> tensor<3xf64>
  %square = tensor.empty() : tensor<3x3xf64>
  %ratios = linalg.generic {indexing_maps = [#all, #row, #all], iterator_types = ["parallel", "parallel"]}
      ins(%g, %peak : tensor<3x3xf64>, tensor<3xf64>) outs(%square : tensor<3x3xf64>) {
  ^bb0(%a: f64, %most: f64, %unused: f64):
    %r = arith.divf %a, %most : f64
    linalg.yield %r : f64
  } -> tensor<3x3xf64>
  %start = arith.constant dense<0.0> : tensor<f64>
  %sum = linalg.generic {indexing_maps = [#all, #all, #none], iterator_types = ["reduction", "reduction"]}
      ins(%ratios, %g : tensor<3x3xf64>, tensor<3x3xf64>) outs(%start : tensor<f64>) {
  ^bb0(%r: f64, %a: f64, %total: f64):
    %term = arith.mulf %r, %a : f64
    %next = arith.addf %total, %term : f64
    linalg.yield %next : f64
  } -> tensor<f64>
  %y = tensor.extract %sum[] : tensor<f64>
  return %y : f64
}
