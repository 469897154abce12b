// Half the squared error of the polynomial with coefficients x against sign(t), at the points t.
func.func @primal(%x: memref<?xf64>, %t: memref<?xf64>) -> f64 {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %zero = arith.constant 0.0 : f64
  %half = arith.constant 0.5 : f64
  %one = arith.constant 1.0 : f64
  %m = memref.dim %x, %c0 : memref<?xf64>
  %n = memref.dim %t, %c0 : memref<?xf64>
  %sum = scf.for %i = %c0 to %n step %c1 iter_args(%partial = %zero) -> f64 {
    %point = memref.load %t[%i] : memref<?xf64>
    %is_zero = arith.cmpf oeq, %point, %zero : f64
    %unit = math.copysign %one, %point : f64
    %sign = arith.select %is_zero, %zero, %unit : f64
    %error, %unused = scf.for %j = %c0 to %m step %c1
        iter_args(%rest = %sign, %power = %one) -> (f64, f64) {
      %coefficient = memref.load %x[%j] : memref<?xf64>
      %term = arith.mulf %coefficient, %power : f64
      %less = arith.subf %rest, %term : f64
      %higher = arith.mulf %power, %point : f64
      scf.yield %less, %higher : f64, f64
    }
    %square = arith.mulf %error, %error : f64
    %next = arith.addf %partial, %square : f64
    scf.yield %next : f64
  }
  %result = arith.mulf %half, %sum : f64
  return %result : f64
}

func.func @gradient(%x: memref<?xf64>, %t: memref<?xf64>, %dx: memref<?xf64>) {
  %one = arith.constant 1.0 : f64
  enzyme.autodiff @primal(%x, %dx, %t, %one) {
    activity = [#enzyme<activity enzyme_dup>, #enzyme<activity enzyme_const>],
    ret_activity = [#enzyme<activity enzyme_activenoneed>]
  } : (memref<?xf64>, memref<?xf64>, memref<?xf64>, f64) -> ()
  return
}
