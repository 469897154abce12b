!matrix = memref<?x?xf64>

func.func private @swap(%columns: memref<?xindex>, %i: index, %j: index) {
  %first = memref.load %columns[%i] : memref<?xindex>
  %second = memref.load %columns[%j] : memref<?xindex>
  memref.store %second, %columns[%i] : memref<?xindex>
  memref.store %first, %columns[%j] : memref<?xindex>
  return
}

// The determinant of the rows from `row` on, in the columns that `columns` lists from `row` on.
// Each term swaps its column to the front, which changes the sign of all terms but the first.
func.func private @minor(%a: !matrix, %columns: memref<?xindex>, %row: index) -> f64 {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %zero = arith.constant 0.0 : f64
  %n = memref.dim %a, %c0 : !matrix
  %below = arith.addi %row, %c1 : index
  %is_last = arith.cmpi eq, %below, %n : index
  %result = scf.if %is_last -> f64 {
    %column = memref.load %columns[%row] : memref<?xindex>
    %entry = memref.load %a[%row, %column] : !matrix
    scf.yield %entry : f64
  } else {
    %sum = scf.for %j = %row to %n step %c1 iter_args(%partial = %zero) -> f64 {
      %column = memref.load %columns[%j] : memref<?xindex>
      %entry = memref.load %a[%row, %column] : !matrix
      func.call @swap(%columns, %row, %j) : (memref<?xindex>, index, index) -> ()
      %rest = func.call @minor(%a, %columns, %below) : (!matrix, memref<?xindex>, index) -> f64
      func.call @swap(%columns, %row, %j) : (memref<?xindex>, index, index) -> ()
      %product = arith.mulf %entry, %rest : f64
      %negated = arith.negf %product : f64
      %is_first = arith.cmpi eq, %j, %row : index
      %term = arith.select %is_first, %product, %negated : f64
      %next = arith.addf %partial, %term : f64
      scf.yield %next : f64
    }
    scf.yield %sum : f64
  }
  return %result : f64
}

// The determinant, by expansion in minors.
func.func @primal(%a: !matrix) -> f64 {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %n = memref.dim %a, %c0 : !matrix
  %columns = memref.alloc(%n) : memref<?xindex>
  scf.for %j = %c0 to %n step %c1 {
    memref.store %j, %columns[%j] : memref<?xindex>
  }
  %result = func.call @minor(%a, %columns, %c0) : (!matrix, memref<?xindex>, index) -> f64
  memref.dealloc %columns : memref<?xindex>
  return %result : f64
}

func.func @gradient(%a: !matrix, %da: !matrix) {
  %one = arith.constant 1.0 : f64
  enzyme.autodiff @primal(%a, %da, %one) {
    activity = [#enzyme<activity enzyme_dup>],
    ret_activity = [#enzyme<activity enzyme_activenoneed>]
  } : (!matrix, !matrix, f64) -> ()
  return
}
