// Lotka and Volterra's prey u[0] and predators u[1], with the four rates in p.
func.func private @slope(%u: tensor<2xf64>, %p: tensor<6xf64>) -> tensor<2xf64> {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c2 = arith.constant 2 : index
  %c3 = arith.constant 3 : index
  %prey = tensor.extract %u[%c0] : tensor<2xf64>
  %predators = tensor.extract %u[%c1] : tensor<2xf64>
  %birth = tensor.extract %p[%c0] : tensor<6xf64>
  %predation = tensor.extract %p[%c1] : tensor<6xf64>
  %death = tensor.extract %p[%c2] : tensor<6xf64>
  %feeding = tensor.extract %p[%c3] : tensor<6xf64>
  %loss = arith.mulf %predation, %predators : f64
  %gain = arith.mulf %feeding, %prey : f64
  %of_prey = arith.subf %birth, %loss : f64
  %of_predators = arith.subf %gain, %death : f64
  %growth = tensor.from_elements %of_prey, %of_predators : tensor<2xf64>
  %du = arith.mulf %growth, %u : tensor<2xf64>
  return %du : tensor<2xf64>
}

// u + h * slope(at)
func.func private @advance(%u: tensor<2xf64>, %at: tensor<2xf64>, %h: f64, %p: tensor<6xf64>)
    -> tensor<2xf64> {
  %du = call @slope(%at, %p) : (tensor<2xf64>, tensor<6xf64>) -> tensor<2xf64>
  %hs = tensor.splat %h : tensor<2xf64>
  %change = arith.mulf %hs, %du : tensor<2xf64>
  %next = arith.addf %u, %change : tensor<2xf64>
  return %next : tensor<2xf64>
}

// The populations at times 0, dt, 2 dt, ... minus the data, which have prey and predators in turn.
// p has the four rates and then the first populations. It takes 20 midpoint steps between samples.
func.func @residuals(%p: tensor<6xf64>, %data: tensor<?xf64>, %dt: f64) -> tensor<?xf64> {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c2 = arith.constant 2 : index
  %steps = arith.constant 20 : index
  %per_step = arith.constant 0.05 : f64
  %half = arith.constant 0.5 : f64
  %h = arith.mulf %dt, %per_step : f64
  %half_h = arith.mulf %h, %half : f64
  %n = tensor.dim %data, %c0 : tensor<?xf64>
  %last = arith.subi %n, %c1 : index
  %first = tensor.extract_slice %p[4] [2] [1] : tensor<6xf64> to tensor<2xf64>
  %blank = tensor.empty(%n) : tensor<?xf64>
  %path, %end = scf.for %i = %c0 to %last step %c2 iter_args(%samples = %blank, %u = %first)
      -> (tensor<?xf64>, tensor<2xf64>) {
    %more = tensor.insert_slice %u into %samples[%i] [2] [1] : tensor<2xf64> into tensor<?xf64>
    %later = scf.for %step = %c0 to %steps step %c1 iter_args(%v = %u) -> tensor<2xf64> {
      %middle = func.call @advance(%v, %v, %half_h, %p)
          : (tensor<2xf64>, tensor<2xf64>, f64, tensor<6xf64>) -> tensor<2xf64>
      %next = func.call @advance(%v, %middle, %h, %p)
          : (tensor<2xf64>, tensor<2xf64>, f64, tensor<6xf64>) -> tensor<2xf64>
      scf.yield %next : tensor<2xf64>
    }
    scf.yield %more, %later : tensor<?xf64>, tensor<2xf64>
  }
  %residuals = arith.subf %path, %data : tensor<?xf64>
  return %residuals : tensor<?xf64>
}
