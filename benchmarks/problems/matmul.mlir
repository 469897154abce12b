!m = tensor<?x?xf64>

func.func private @product(%a: !m, %b: !m) -> !m {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %zero = arith.constant 0.0 : f64
  %rows = tensor.dim %a, %c0 : !m
  %columns = tensor.dim %b, %c1 : !m
  %empty = tensor.empty(%rows, %columns) : !m
  %zeros = linalg.fill ins(%zero : f64) outs(%empty : !m) -> !m
  %c = linalg.matmul ins(%a, %b : !m, !m) outs(%zeros : !m) -> !m
  return %c : !m
}

func.func @primal(%a: !m, %b: !m, %seed: !m) -> !m {
  %c = call @product(%a, %b) : (!m, !m) -> !m
  return %c : !m
}

func.func @gradient(%a: !m, %b: !m, %seed: !m) -> (!m, !m) {
  %da, %db = enzyme.autodiff @product(%a, %b, %seed) {
    activity = [#enzyme<activity enzyme_active>, #enzyme<activity enzyme_active>],
    ret_activity = [#enzyme<activity enzyme_activenoneed>]
  } : (!m, !m, !m) -> (!m, !m)
  return %da, %db : !m, !m
}
