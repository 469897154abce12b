!w1 = tensor<32x64xf64>
!w2 = tensor<10x32xf64>
!input = tensor<64xf64>
!hidden = tensor<32xf64>
!output = tensor<10xf64>

// Half the squared error of a two-layer perceptron on one example.
func.func private @loss(%w1: !w1, %b1: !hidden, %w2: !w2, %b2: !output,
                        %x: !input, %y: !output) -> f64 {
  %half = arith.constant 0.5 : f64
  %zero = arith.constant dense<0.0> : tensor<f64>
  %z = linalg.matvec ins(%w1, %x : !w1, !input) outs(%b1 : !hidden) -> !hidden
  %h = math.tanh %z : !hidden
  %guess = linalg.matvec ins(%w2, %h : !w2, !hidden) outs(%b2 : !output) -> !output
  %error = arith.subf %guess, %y : !output
  %dot = linalg.dot ins(%error, %error : !output, !output) outs(%zero : tensor<f64>) -> tensor<f64>
  %sum = tensor.extract %dot[] : tensor<f64>
  %result = arith.mulf %half, %sum : f64
  return %result : f64
}

func.func private @gradient(%w1: !w1, %b1: !hidden, %w2: !w2, %b2: !output,
                            %x: !input, %y: !output) -> (!w1, !hidden, !w2, !output) {
  %one = arith.constant 1.0 : f64
  %d:4 = enzyme.autodiff @loss(%w1, %b1, %w2, %b2, %x, %y, %one) {
    activity = [#enzyme<activity enzyme_active>, #enzyme<activity enzyme_active>,
                #enzyme<activity enzyme_active>, #enzyme<activity enzyme_active>,
                #enzyme<activity enzyme_const>, #enzyme<activity enzyme_const>],
    ret_activity = [#enzyme<activity enzyme_activenoneed>]
  } : (!w1, !hidden, !w2, !output, !input, !output, f64) -> (!w1, !hidden, !w2, !output)
  return %d#0, %d#1, %d#2, %d#3 : !w1, !hidden, !w2, !output
}

// The batches below share the weights. Their extent is dynamic: it is that of %xs.
func.func @primal(%w1: !w1, %b1: !hidden, %w2: !w2, %b2: !output,
                  %xs: tensor<?x64xf64>, %ys: tensor<?x10xf64>) -> tensor<?xf64> {
  %losses = enzyme.batch @loss(%w1, %b1, %w2, %b2, %xs, %ys) {
    batch_shape = array<i64: -9223372036854775808>
  } : (!w1, !hidden, !w2, !output, tensor<?x64xf64>, tensor<?x10xf64>) -> tensor<?xf64>
  return %losses : tensor<?xf64>
}

func.func @gradients(%w1: !w1, %b1: !hidden, %w2: !w2, %b2: !output,
                     %xs: tensor<?x64xf64>, %ys: tensor<?x10xf64>)
    -> (tensor<?x32x64xf64>, tensor<?x32xf64>, tensor<?x10x32xf64>, tensor<?x10xf64>) {
  %d:4 = enzyme.batch @gradient(%w1, %b1, %w2, %b2, %xs, %ys) {
    batch_shape = array<i64: -9223372036854775808>
  } : (!w1, !hidden, !w2, !output, tensor<?x64xf64>, tensor<?x10xf64>)
      -> (tensor<?x32x64xf64>, tensor<?x32xf64>, tensor<?x10x32xf64>, tensor<?x10xf64>)
  return %d#0, %d#1, %d#2, %d#3
      : tensor<?x32x64xf64>, tensor<?x32xf64>, tensor<?x10x32xf64>, tensor<?x10xf64>
}
