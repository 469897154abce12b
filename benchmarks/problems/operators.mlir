// The sum of squares: so cheap that whatever an operator adds to its gradient shows.
func.func @squares(%x: memref<?xf64>) -> f64 {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %zero = arith.constant 0.0 : f64
  %n = memref.dim %x, %c0 : memref<?xf64>
  %sum = scf.for %i = %c0 to %n step %c1 iter_args(%partial = %zero) -> f64 {
    %a = memref.load %x[%i] : memref<?xf64>
    %square = arith.mulf %a, %a : f64
    %next = arith.addf %partial, %square : f64
    scf.yield %next : f64
  }
  return %sum : f64
}

func.func @by_hand(%x: memref<?xf64>, %dx: memref<?xf64>) {
  %zero = arith.constant 0.0 : f64
  %one = arith.constant 1.0 : f64
  linalg.fill ins(%zero : f64) outs(%dx : memref<?xf64>)
  enzyme.autodiff @squares(%x, %dx, %one) {
    activity = [#enzyme<activity enzyme_dup>],
    ret_activity = [#enzyme<activity enzyme_activenoneed>]
  } : (memref<?xf64>, memref<?xf64>, f64) -> ()
  return
}

// The residual of Bratu's problem, u'' + exp(u) = 0 on [0, 1] with zero ends, times h^2.
func.func @bratu(%y: memref<?xf64>, %u: memref<?xf64>, %hh: f64) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %two = arith.constant 2.0 : f64
  %n = memref.dim %u, %c0 : memref<?xf64>
  %last = arith.subi %n, %c1 : index
  %start = memref.load %u[%c0] : memref<?xf64>
  memref.store %start, %y[%c0] : memref<?xf64>
  scf.for %i = %c1 to %last step %c1 {
    %before = arith.subi %i, %c1 : index
    %after = arith.addi %i, %c1 : index
    %left = memref.load %u[%before] : memref<?xf64>
    %here = memref.load %u[%i] : memref<?xf64>
    %right = memref.load %u[%after] : memref<?xf64>
    %sides = arith.addf %left, %right : f64
    %twice = arith.mulf %two, %here : f64
    %curvature = arith.subf %sides, %twice : f64
    %heat = math.exp %here : f64
    %source = arith.mulf %hh, %heat : f64
    %residual = arith.addf %curvature, %source : f64
    memref.store %residual, %y[%i] : memref<?xf64>
  }
  %end = memref.load %u[%last] : memref<?xf64>
  memref.store %end, %y[%last] : memref<?xf64>
  return
}
