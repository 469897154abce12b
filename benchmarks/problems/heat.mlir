!grid = memref<?x?xf64>

// One explicit step of the heat equation. The edges keep their values.
func.func private @diffuse(%u: !grid, %next: !grid) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %rate = arith.constant 0.2 : f64
  %four = arith.constant 4.0 : f64
  %rows = memref.dim %u, %c0 : !grid
  %columns = memref.dim %u, %c1 : !grid
  %last_row = arith.subi %rows, %c1 : index
  %last_column = arith.subi %columns, %c1 : index
  scf.for %i = %c1 to %last_row step %c1 {
    %up = arith.subi %i, %c1 : index
    %down = arith.addi %i, %c1 : index
    scf.for %j = %c1 to %last_column step %c1 {
      %left = arith.subi %j, %c1 : index
      %right = arith.addi %j, %c1 : index
      %centre = memref.load %u[%i, %j] : !grid
      %north = memref.load %u[%up, %j] : !grid
      %south = memref.load %u[%down, %j] : !grid
      %west = memref.load %u[%i, %left] : !grid
      %east = memref.load %u[%i, %right] : !grid
      %vertical = arith.addf %north, %south : f64
      %horizontal = arith.addf %west, %east : f64
      %around = arith.addf %vertical, %horizontal : f64
      %own = arith.mulf %four, %centre : f64
      %laplacian = arith.subf %around, %own : f64
      %change = arith.mulf %rate, %laplacian : f64
      %new = arith.addf %centre, %change : f64
      memref.store %new, %next[%i, %j] : !grid
    }
  }
  return
}

// Half the squared distance from `target` of the field that `initial` becomes in `steps` steps.
func.func @primal(%initial: !grid, %target: !grid, %steps: index) -> f64 {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %zero = arith.constant 0.0 : f64
  %half = arith.constant 0.5 : f64
  %rows = memref.dim %initial, %c0 : !grid
  %columns = memref.dim %initial, %c1 : !grid
  %a = memref.alloc(%rows, %columns) : !grid
  %b = memref.alloc(%rows, %columns) : !grid
  memref.copy %initial, %a : !grid to !grid
  memref.copy %initial, %b : !grid to !grid
  %final, %spare = scf.for %step = %c0 to %steps step %c1
      iter_args(%u = %a, %next = %b) -> (!grid, !grid) {
    func.call @diffuse(%u, %next) : (!grid, !grid) -> ()
    scf.yield %next, %u : !grid, !grid
  }
  %sum = scf.for %i = %c0 to %rows step %c1 iter_args(%above = %zero) -> f64 {
    %through_row = scf.for %j = %c0 to %columns step %c1 iter_args(%partial = %above) -> f64 {
      %reached = memref.load %final[%i, %j] : !grid
      %wanted = memref.load %target[%i, %j] : !grid
      %error = arith.subf %reached, %wanted : f64
      %square = arith.mulf %error, %error : f64
      %more = arith.addf %partial, %square : f64
      scf.yield %more : f64
    }
    scf.yield %through_row : f64
  }
  memref.dealloc %a : !grid
  memref.dealloc %b : !grid
  %result = arith.mulf %half, %sum : f64
  return %result : f64
}

func.func @gradient(%initial: !grid, %target: !grid, %steps: index, %dinitial: !grid) {
  %one = arith.constant 1.0 : f64
  enzyme.autodiff @primal(%initial, %dinitial, %target, %steps, %one) {
    activity = [#enzyme<activity enzyme_dup>, #enzyme<activity enzyme_const>,
                #enzyme<activity enzyme_const>],
    ret_activity = [#enzyme<activity enzyme_activenoneed>]
  } : (!grid, !grid, !grid, index, f64) -> ()
  return
}
