// The 8 x 8 Jacobians of many Lorenz-96 trajectories, shaped for a GPU.
//
// A thread has at most 255 registers, and the four vectors of a Runge-Kutta step take 64 for the
// state and 64 for each tangent. So a thread computes two columns, and four threads a Jacobian.

!state = tensor<8xf64>
!pair = tensor<2x8xf64>
!jacobian = tensor<4x2x8xf64>

// rate[i] = (x[i+1] - x[i-2]) * x[i-1] - x[i] + 8, with indices that wrap around.
func.func private @rates(%x: !state) -> !state {
  %forcing = arith.constant dense<8.0> : !state
  %twice = tensor.concat dim(0) %x, %x : (!state, !state) -> tensor<16xf64>
  %next = tensor.extract_slice %twice[1] [8] [1] : tensor<16xf64> to !state
  %second = tensor.extract_slice %twice[6] [8] [1] : tensor<16xf64> to !state
  %previous = tensor.extract_slice %twice[7] [8] [1] : tensor<16xf64> to !state
  %gap = arith.subf %next, %second : !state
  %advection = arith.mulf %gap, %previous fastmath<contract> : !state
  %damped = arith.subf %advection, %x fastmath<contract> : !state
  %rate = arith.addf %damped, %forcing : !state
  return %rate : !state
}

func.func private @advance(%x: !state, %h: f64, %rate: !state) -> !state {
  %steps = tensor.splat %h : !state
  %change = arith.mulf %steps, %rate fastmath<contract> : !state
  %sum = arith.addf %x, %change fastmath<contract> : !state
  return %sum : !state
}

// The state after `steps` steps of 0.0001.
func.func private @trajectory(%x0: !state, %steps: index) -> !state {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %two = arith.constant 2.0 : f64
  %three = arith.constant 3.0 : f64
  %h = arith.constant 1.0e-4 : f64
  %half = arith.divf %h, %two : f64
  %third = arith.divf %h, %three : f64
  %sixth = arith.divf %third, %two : f64
  %final = scf.for %step = %c0 to %steps step %c1 iter_args(%x = %x0) -> !state {
    %k1 = func.call @rates(%x) : (!state) -> !state
    %s1 = func.call @advance(%x, %sixth, %k1) : (!state, f64, !state) -> !state
    %x2 = func.call @advance(%x, %half, %k1) : (!state, f64, !state) -> !state
    %k2 = func.call @rates(%x2) : (!state) -> !state
    %s2 = func.call @advance(%s1, %third, %k2) : (!state, f64, !state) -> !state
    %x3 = func.call @advance(%x, %half, %k2) : (!state, f64, !state) -> !state
    %k3 = func.call @rates(%x3) : (!state) -> !state
    %s3 = func.call @advance(%s2, %third, %k3) : (!state, f64, !state) -> !state
    %x4 = func.call @advance(%x, %h, %k3) : (!state, f64, !state) -> !state
    %k4 = func.call @rates(%x4) : (!state) -> !state
    %s4 = func.call @advance(%s3, %sixth, %k4) : (!state, f64, !state) -> !state
    scf.yield %s4 : !state
  }
  return %final : !state
}

func.func private @two_columns(%x0: !state, %directions: !pair, %steps: index) -> !pair {
  %columns = enzyme.fwddiff @trajectory(%x0, %directions, %steps) {
    activity = [#enzyme<activity enzyme_dup>, #enzyme<activity enzyme_const>],
    ret_activity = [#enzyme<activity enzyme_dupnoneed>], width = 2
  } : (!state, !pair, index) -> !pair
  return %columns : !pair
}

func.func private @jacobian(%x0: !state, %directions: !jacobian, %steps: index) -> !jacobian {
  %columns = enzyme.batch @two_columns(%x0, %directions, %steps) {batch_shape = array<i64: 4>}
      : (!state, !jacobian, index) -> !jacobian
  return %columns : !jacobian
}

// With the identity as `directions`, result[n, i, j] is column 2 * i + j of Jacobian n.
func.func @jacobians(%x0: tensor<?x8xf64>, %directions: !jacobian, %steps: index)
    -> tensor<?x4x2x8xf64> {
  %all = enzyme.batch @jacobian(%x0, %directions, %steps) {
    batch_shape = array<i64: -9223372036854775808>
  } : (tensor<?x8xf64>, !jacobian, index) -> tensor<?x4x2x8xf64>
  return %all : tensor<?x4x2x8xf64>
}
