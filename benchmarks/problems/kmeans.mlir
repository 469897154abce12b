!matrix = memref<?x?xf64>

// The sum over the points of the squared distance to the nearest centroid.
func.func @primal(%centroids: !matrix, %points: !matrix) -> f64 {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %zero = arith.constant 0.0 : f64
  %infinity = arith.constant 0x7FF0000000000000 : f64
  %k = memref.dim %centroids, %c0 : !matrix
  %n = memref.dim %points, %c0 : !matrix
  %d = memref.dim %points, %c1 : !matrix
  %cost = scf.for %i = %c0 to %n step %c1 iter_args(%partial = %zero) -> f64 {
    %nearest = scf.for %c = %c0 to %k step %c1 iter_args(%least = %infinity) -> f64 {
      %distance = scf.for %j = %c0 to %d step %c1 iter_args(%sum = %zero) -> f64 {
        %coordinate = memref.load %points[%i, %j] : !matrix
        %centre = memref.load %centroids[%c, %j] : !matrix
        %gap = arith.subf %coordinate, %centre : f64
        %square = arith.mulf %gap, %gap : f64
        %next = arith.addf %sum, %square : f64
        scf.yield %next : f64
      }
      %lesser = arith.minimumf %least, %distance : f64
      scf.yield %lesser : f64
    }
    %next = arith.addf %partial, %nearest : f64
    scf.yield %next : f64
  }
  return %cost : f64
}

func.func private @gradient(%centroids: !matrix, %points: !matrix, %gradient: !matrix) {
  %one = arith.constant 1.0 : f64
  enzyme.autodiff @primal(%centroids, %gradient, %points, %one) {
    activity = [#enzyme<activity enzyme_dup>, #enzyme<activity enzyme_const>],
    ret_activity = [#enzyme<activity enzyme_activenoneed>]
  } : (!matrix, !matrix, !matrix, f64) -> ()
  return
}

// Newton's direction. The Hessian is diagonal, so its product with ones is its diagonal.
func.func @direction(%centroids: !matrix, %points: !matrix, %direction: !matrix) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %zero = arith.constant 0.0 : f64
  %one = arith.constant 1.0 : f64
  %k = memref.dim %centroids, %c0 : !matrix
  %d = memref.dim %centroids, %c1 : !matrix
  %ones = memref.alloc(%k, %d) : !matrix
  %gradient = memref.alloc(%k, %d) : !matrix
  %diagonal = memref.alloc(%k, %d) : !matrix
  linalg.fill ins(%one : f64) outs(%ones : !matrix)
  linalg.fill ins(%zero : f64) outs(%gradient : !matrix)
  linalg.fill ins(%zero : f64) outs(%diagonal : !matrix)
  enzyme.fwddiff @gradient(%centroids, %ones, %points, %gradient, %diagonal) {
    activity = [#enzyme<activity enzyme_dup>, #enzyme<activity enzyme_const>,
                #enzyme<activity enzyme_dup>],
    ret_activity = []
  } : (!matrix, !matrix, !matrix, !matrix, !matrix) -> ()
  linalg.div ins(%gradient, %diagonal : !matrix, !matrix) outs(%direction : !matrix)
  memref.dealloc %ones : !matrix
  memref.dealloc %gradient : !matrix
  memref.dealloc %diagonal : !matrix
  return
}
