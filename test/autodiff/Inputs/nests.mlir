// Affine nests on buffers: a stencil into scratch, and then a sum.
func.func @f(%x: memref<3x5xf64>) -> f64 {
  %zero = arith.constant 0.0 : f64
  %t = memref.alloc() : memref<3x4xf64>
  affine.for %i = 0 to 3 {
    affine.for %j = 0 to 4 {
      %a = affine.load %x[%i, %j] : memref<3x5xf64>
      %b = affine.load %x[%i, %j + 1] : memref<3x5xf64>
      %c = arith.mulf %a, %b : f64
      affine.store %c, %t[%i, %j] : memref<3x4xf64>
    }
  }
  %y = affine.for %i = 0 to 3 iter_args(%outer = %zero) -> f64 {
    %row = affine.for %j = 0 to 4 iter_args(%inner = %zero) -> f64 {
      %a = affine.load %t[%i, %j] : memref<3x4xf64>
      %term = arith.mulf %a, %a : f64
      %next = arith.addf %inner, %term : f64
      affine.yield %next : f64
    }
    %next = arith.addf %outer, %row : f64
    affine.yield %next : f64
  }
  memref.dealloc %t : memref<3x4xf64>
  return %y : f64
}
