!strided = memref<?x?xf64, strided<[?, ?], offset: ?>>
!large = tensor<300000xf64>
!any = tensor<?xf64>

func.func @mix(%a: i8, %b: f32, %c: i1, %d: complex<f64>, %e: i16) -> (i16, f64, i1, f32) {
  %wide = arith.extsi %a : i8 to i16
  %sum = arith.addi %wide, %e : i16
  %im = complex.im %d : complex<f64>
  %square = arith.mulf %b, %b : f32
  return %sum, %im, %c, %square : i16, f64, i1, f32
}

func.func @negate_row(%m: !strided, %i: index) -> memref<?xf64, strided<[?], offset: ?>> {
  %c1 = arith.constant 1 : index
  %n = memref.dim %m, %c1 : !strided
  %row = memref.subview %m[%i, 0] [1, %n] [1, 1] : !strided to memref<?xf64, strided<[?], offset: ?>>
  linalg.negf ins(%row : memref<?xf64, strided<[?], offset: ?>>)
              outs(%row : memref<?xf64, strided<[?], offset: ?>>)
  return %row : memref<?xf64, strided<[?], offset: ?>>
}

func.func @squares(%small: tensor<3xf64>, %x: !any) -> (tensor<3xf64>, !any) {
  %a = arith.mulf %small, %small : tensor<3xf64>
  %b = arith.mulf %x, %x : !any
  return %a, %b : tensor<3xf64>, !any
}

func.func @divide(%a: i64, %b: i64) -> i64 {
  %q = arith.divsi %a, %b : i64
  return %q : i64
}

func.func @repeat(%x: !any) -> (!any, !any, !any) {
  %y = arith.negf %x : !any
  return %x, %y, %y : !any, !any, !any
}

func.func @large(%x: !large) -> !large {
  %y = arith.mulf %x, %x : !large
  return %y : !large
}

// Its results come from a shared callee, from a branch, from its argument, and twice.
func.func @larger(%x: !large, %m: memref<f64>, %c: i1) -> (tensor<3x100000xf64>, !large, !large, !large) {
  %y = call @large(%x) : (!large) -> !large
  %z = call @large(%y) : (!large) -> !large
  %rows = tensor.expand_shape %z [[0, 1]] output_shape [3, 100000] : !large into tensor<3x100000xf64>
  %either = scf.if %c -> !large {
    %negated = arith.negf %y : !large
    scf.yield %negated : !large
  } else {
    scf.yield %y : !large
  }
  return %rows, %either, %x, %z : tensor<3x100000xf64>, !large, !large, !large
}
