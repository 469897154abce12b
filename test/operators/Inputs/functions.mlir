#each = affine_map<(i) -> (i)>
#all = affine_map<(i) -> ()>

func.func @squares(%x: memref<?xf64>) -> f64 {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %zero = arith.constant 0.0 : f64
  %n = memref.dim %x, %c0 : memref<?xf64>
  %sum = scf.for %i = %c0 to %n step %c1 iter_args(%s = %zero) -> f64 {
    %a = memref.load %x[%i] : memref<?xf64>
    %square = arith.mulf %a, %a : f64
    %next = arith.addf %s, %square : f64
    scf.yield %next : f64
  }
  return %sum : f64
}

// The sum of k (x[i] - x[i-1]^2)^2 + (1 - x[i-1])^2.
func.func @rosenbrock(%x: memref<?xf64>, %k: f64) -> f64 {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %zero = arith.constant 0.0 : f64
  %one = arith.constant 1.0 : f64
  %n = memref.dim %x, %c0 : memref<?xf64>
  %sum = scf.for %i = %c1 to %n step %c1 iter_args(%s = %zero) -> f64 {
    %h = arith.subi %i, %c1 : index
    %a = memref.load %x[%h] : memref<?xf64>
    %b = memref.load %x[%i] : memref<?xf64>
    %aa = arith.mulf %a, %a : f64
    %d = arith.subf %b, %aa : f64
    %dd = arith.mulf %d, %d : f64
    %kdd = arith.mulf %k, %dd : f64
    %e = arith.subf %one, %a : f64
    %ee = arith.mulf %e, %e : f64
    %term = arith.addf %kdd, %ee : f64
    %next = arith.addf %s, %term : f64
    scf.yield %next : f64
  }
  return %sum : f64
}

// The sum of tanh(w x).
func.func @layer(%w: tensor<2x?xf64>, %x: tensor<?xf64>) -> f64 {
  %zeros = arith.constant dense<0.0> : tensor<2xf64>
  %zero = arith.constant dense<0.0> : tensor<f64>
  %wx = linalg.matvec ins(%w, %x : tensor<2x?xf64>, tensor<?xf64>)
      outs(%zeros : tensor<2xf64>) -> tensor<2xf64>
  %y = math.tanh %wx : tensor<2xf64>
  %sum = linalg.reduce { arith.addf } ins(%y : tensor<2xf64>) outs(%zero : tensor<f64>)
      dimensions = [0]
  %result = tensor.extract %sum[] : tensor<f64>
  return %result : f64
}

// x[i] = x[i] x[i-1] in place, then scratch[i] = sin x[i], and the sum of that.
func.func @clobber(%x: memref<?xf64>, %scratch: memref<?xf64>) -> f64 {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %n = memref.dim %x, %c0 : memref<?xf64>
  scf.for %i = %c1 to %n step %c1 {
    %h = arith.subi %i, %c1 : index
    %a = memref.load %x[%h] : memref<?xf64>
    %b = memref.load %x[%i] : memref<?xf64>
    %ab = arith.mulf %a, %b : f64
    memref.store %ab, %x[%i] : memref<?xf64>
  }
  linalg.map { math.sin } ins(%x : memref<?xf64>) outs(%scratch : memref<?xf64>)
  %result = call @squares(%scratch) : (memref<?xf64>) -> f64
  return %result : f64
}

// sin(t x), the square of t, and the length of x.
func.func @wave(%t: f64, %x: tensor<?xf64>) -> (tensor<?xf64>, f64, index) {
  %c0 = arith.constant 0 : index
  %n = tensor.dim %x, %c0 : tensor<?xf64>
  %ts = tensor.splat %t[%n] : tensor<?xf64>
  %tx = arith.mulf %ts, %x : tensor<?xf64>
  %y = math.sin %tx : tensor<?xf64>
  %tt = arith.mulf %t, %t : f64
  return %y, %tt, %n : tensor<?xf64>, f64, index
}

// y[i] = exp(t x[i mod n]) x[(i + 1) mod n], for each i but 0.
func.func @in_place(%y: memref<?xf64>, %x: memref<?xf64>, %t: f64) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %m = memref.dim %y, %c0 : memref<?xf64>
  %n = memref.dim %x, %c0 : memref<?xf64>
  scf.for %i = %c1 to %m step %c1 {
    %next = arith.addi %i, %c1 : index
    %j = arith.remui %i, %n : index
    %k = arith.remui %next, %n : index
    %a = memref.load %x[%j] : memref<?xf64>
    %b = memref.load %x[%k] : memref<?xf64>
    %ta = arith.mulf %t, %a : f64
    %e = math.exp %ta : f64
    %r = arith.mulf %e, %b : f64
    memref.store %r, %y[%i] : memref<?xf64>
  }
  return
}

// u = u + dt u^2, in place.
func.func @step(%u: memref<3xf64, strided<[?], offset: ?>>, %dt: f64) {
  affine.for %i = 0 to 3 {
    %a = affine.load %u[%i] : memref<3xf64, strided<[?], offset: ?>>
    %aa = arith.mulf %a, %a : f64
    %change = arith.mulf %dt, %aa : f64
    %b = arith.addf %a, %change : f64
    affine.store %b, %u[%i] : memref<3xf64, strided<[?], offset: ?>>
  }
  return
}

// The first n powers of x, from the 0th, in a buffer that it returns.
func.func @powers(%x: f64, %n: index) -> memref<?xf64> {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %one = arith.constant 1.0 : f64
  %y = memref.alloc(%n) : memref<?xf64>
  scf.for %i = %c0 to %n step %c1 iter_args(%power = %one) -> f64 {
    memref.store %power, %y[%i] : memref<?xf64>
    %next = arith.mulf %power, %x : f64
    scf.yield %next : f64
  }
  return %y : memref<?xf64>
}

// Van der Pol's equation.
func.func @oscillator(%t: f64, %u: tensor<2xf64>, %mu: f64) -> tensor<2xf64> {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %one = arith.constant 1.0 : f64
  %x = tensor.extract %u[%c0] : tensor<2xf64>
  %v = tensor.extract %u[%c1] : tensor<2xf64>
  %xx = arith.mulf %x, %x : f64
  %rest = arith.subf %one, %xx : f64
  %damping = arith.mulf %mu, %rest : f64
  %force = arith.mulf %damping, %v : f64
  %a = arith.subf %force, %x : f64
  %du = tensor.from_elements %v, %a : tensor<2xf64>
  return %du : tensor<2xf64>
}
