// A convolution, and quotients and roots that are not finite in lanes that a mask turns off.
#all = affine_map<(i, j) -> (i, j)>
#none = affine_map<(i, j) -> ()>

func.func @f(%x: tensor<3x5xf64>) -> f64 {
  %c1 = arith.constant 1 : index
  %scale = tensor.extract %x[%c1, %c1] : tensor<3x5xf64>
  %empty = tensor.empty() : tensor<3x5xf64>
  %ratios = linalg.generic {indexing_maps = [#all, #all], iterator_types = ["parallel", "parallel"]}
      ins(%x : tensor<3x5xf64>) outs(%empty : tensor<3x5xf64>) {
  ^bb0(%a: f64, %unused: f64):
    %r = arith.divf %scale, %a : f64
    linalg.yield %r : f64
  } -> tensor<3x5xf64>
  %filter = tensor.extract_slice %x[0, 0] [2, 2] [1, 2] : tensor<3x5xf64> to tensor<2x2xf64>
  %ones = arith.constant dense<1.0> : tensor<2x4xf64>
  %windows = linalg.conv_2d ins(%ratios, %filter : tensor<3x5xf64>, tensor<2x2xf64>)
      outs(%ones : tensor<2x4xf64>) -> tensor<2x4xf64>
  %start = arith.constant dense<0.0> : tensor<f64>
  %sum = linalg.generic {indexing_maps = [#all, #none], iterator_types = ["reduction", "reduction"]}
      ins(%windows : tensor<2x4xf64>) outs(%start : tensor<f64>) {
  ^bb0(%a: f64, %total: f64):
    %scaled = arith.mulf %a, %scale : f64
    %term = math.sqrt %scaled : f64
    %next = arith.addf %total, %term : f64
    linalg.yield %next : f64
  } -> tensor<f64>
  %y = tensor.extract %sum[] : tensor<f64>
  return %y : f64
}
