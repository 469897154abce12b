// Tensors that loops carry, swap and choose between, so that ownership is known only at run time.
!row = tensor<5xf64>

func.func private @squared(%a: !row) -> !row attributes {no_inline} {
  %empty = tensor.empty() : !row
  %b = linalg.mul ins(%a, %a : !row, !row) outs(%empty : !row) -> !row
  return %b : !row
}

func.func @f(%x: tensor<3x5xf64>) -> f64 {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c3 = arith.constant 3 : index
  %ones = arith.constant dense<1.0> : !row
  %first = tensor.extract_slice %x[0, 0] [1, 5] [1, 1] : tensor<3x5xf64> to !row
  %last:2 = scf.for %i = %c0 to %c3 step %c1 iter_args(%a = %first, %b = %ones) -> (!row, !row) {
    %row = tensor.extract_slice %x[%i, 0] [1, 5] [1, 1] : tensor<3x5xf64> to !row
    %is_middle = arith.cmpi eq, %i, %c1 : index
    %chosen = scf.if %is_middle -> !row {
      scf.yield %b : !row
    } else {
      %s = func.call @squared(%a) : (!row) -> !row
      scf.yield %s : !row
    }
    %empty = tensor.empty() : !row
    %next = linalg.add ins(%chosen, %row : !row, !row) outs(%empty : !row) -> !row
    scf.yield %next, %chosen : !row, !row
  }
  %end:2 = scf.while (%k = %c0, %u = %last#0) : (index, !row) -> (index, !row) {
    %again = arith.cmpi ule, %k, %c1 : index
    scf.condition(%again) %k, %u : index, !row
  } do {
  ^bb0(%k: index, %u: !row):
    %empty = tensor.empty() : !row
    %v = linalg.mul ins(%u, %last#1 : !row, !row) outs(%empty : !row) -> !row
    %k1 = arith.addi %k, %c1 : index
    scf.yield %k1, %v : index, !row
  }
  %start = arith.constant dense<0.0> : tensor<f64>
  %dot = linalg.dot ins(%end#1, %first : !row, !row) outs(%start : tensor<f64>) -> tensor<f64>
  %y = tensor.extract %dot[] : tensor<f64>
  return %y : f64
}
