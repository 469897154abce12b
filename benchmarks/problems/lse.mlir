// log(sum(exp(x))), shifted by the largest element so that nothing overflows.
func.func @primal(%x: tensor<?xf64>) -> f64 {
  %lowest = arith.constant dense<0xFFF0000000000000> : tensor<f64>
  %zero = arith.constant dense<0.0> : tensor<f64>
  %max = linalg.reduce { arith.maximumf }
      ins(%x : tensor<?xf64>) outs(%lowest : tensor<f64>) dimensions = [0]
  %shift = tensor.extract %max[] : tensor<f64>
  %sum = linalg.generic {
    indexing_maps = [affine_map<(i) -> (i)>, affine_map<(i) -> ()>],
    iterator_types = ["reduction"]
  } ins(%x : tensor<?xf64>) outs(%zero : tensor<f64>) {
  ^bb0(%element: f64, %partial: f64):
    %shifted = arith.subf %element, %shift : f64
    %term = math.exp %shifted : f64
    %next = arith.addf %partial, %term : f64
    linalg.yield %next : f64
  } -> tensor<f64>
  %total = tensor.extract %sum[] : tensor<f64>
  %log = math.log %total : f64
  %result = arith.addf %shift, %log : f64
  return %result : f64
}

func.func @gradient(%x: tensor<?xf64>) -> tensor<?xf64> {
  %one = arith.constant 1.0 : f64
  %dx = enzyme.autodiff @primal(%x, %one) {
    activity = [#enzyme<activity enzyme_active>],
    ret_activity = [#enzyme<activity enzyme_activenoneed>]
  } : (tensor<?xf64>, f64) -> tensor<?xf64>
  return %dx : tensor<?xf64>
}
