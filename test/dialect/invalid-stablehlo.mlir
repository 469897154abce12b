// RUN: enzyme-opt %s --enzyme --split-input-file --verify-diagnostics

func.func @wrong_shape(%x: tensor<2xf32>) -> tensor<3xf32> {
  // expected-error @+1 {{number of output elements (3) doesn't match}}
  %y = stablehlo.reshape %x : (tensor<2xf32>) -> tensor<3xf32>
  return %y : tensor<3xf32>
}

// -----

func.func @misspelt(%x: tensor<2xf32>) {
  // expected-error @+1 {{unknown op 'check.expect_nothing'}}
  check.expect_nothing %x : tensor<2xf32>
  return
}

// -----

func.func @dynamic(%x: tensor<?xf32>) -> tensor<?xf32> {
  // expected-error @+1 {{cannot differentiate or batch 'stablehlo.sine' on a dynamic shape}}
  %y = stablehlo.sine %x : tensor<?xf32>
  return %y : tensor<?xf32>
}

func.func @main(%x: tensor<?xf32>) -> tensor<?xf32> {
  %dy = enzyme.fwddiff @dynamic(%x, %x) {
    activity = [#enzyme<activity enzyme_dup>], ret_activity = [#enzyme<activity enzyme_dupnoneed>]
  } : (tensor<?xf32>, tensor<?xf32>) -> tensor<?xf32>
  return %dy : tensor<?xf32>
}
