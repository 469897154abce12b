func.func @square(%x: f64) -> f64 {
  %y = arith.mulf %x, %x : f64
  return %y : f64
}

func.func @tangents(%x: f64, %dx: tensor<2xf64>) -> tensor<2xf64> {
  %dy = enzyme.fwddiff @square(%x, %dx) {
    activity = [#enzyme<activity enzyme_dup>],
    ret_activity = [#enzyme<activity enzyme_dupnoneed>], width = 2
  } : (f64, tensor<2xf64>) -> tensor<2xf64>
  return %dy : tensor<2xf64>
}
