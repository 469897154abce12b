// conv.py puts @layer, from enzyme_mlir.nn.conv, before this file.
!x = memref<?x16x32x32xf64>
!w = memref<32x16x3x3xf64>
!y = memref<?x32x32x32xf64>

// Half the sum of the squares of a convolution layer's outputs.
func.func @primal(%x: !x, %w: !w) -> f64 {
  %c0 = arith.constant 0 : index
  %zero = arith.constant 0.0 : f64
  %half = arith.constant 0.5 : f64
  %batch = memref.dim %x, %c0 : !x
  %y = memref.alloc(%batch) : !y
  func.call @layer(%y, %x, %w) : (!y, !x, !w) -> ()
  %outputs = memref.collapse_shape %y [[0, 1, 2, 3]] : !y into memref<?xf64>
  %count = memref.dim %outputs, %c0 : memref<?xf64>
  %sum = affine.for %i = 0 to %count iter_args(%total = %zero) -> f64 {
    %value = affine.load %outputs[%i] : memref<?xf64>
    %square = arith.mulf %value, %value : f64
    %next = arith.addf %total, %square : f64
    affine.yield %next : f64
  }
  memref.dealloc %y : !y
  %loss = arith.mulf %half, %sum : f64
  return %loss : f64
}

func.func @gradient(%x: !x, %w: !w, %dx: !x, %dw: !w) {
  %one = arith.constant 1.0 : f64
  enzyme.autodiff @primal(%x, %dx, %w, %dw, %one) {
    activity = [#enzyme<activity enzyme_dup>, #enzyme<activity enzyme_dup>],
    ret_activity = [#enzyme<activity enzyme_activenoneed>]
  } : (!x, !x, !w, !w, f64) -> ()
  return
}
