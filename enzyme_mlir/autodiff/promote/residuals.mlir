// A hash table from the address of a narrow float to what its last rounding lost.
//
// A row has an address, the number that was stored there, and its residual. There is a power of two
// of them, and then one that counts the used ones. Neighbouring addresses get neighbouring rows.

!rows = memref<?x3xi64>

func.func @find(%rows: !rows, %address: i64) -> index {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c2 = arith.constant 2 : index
  %c5 = arith.constant 5 : index
  %c17 = arith.constant 17 : index
  %c32 = arith.constant 32 : index
  %golden = arith.constant 0x61C8864680B583EB : index
  %unused = arith.constant 0 : i64
  %length = memref.dim %rows, %c0 : !rows
  %mask = arith.subi %length, %c2 : index
  %number = arith.index_cast %address : i64 to index
  %element = arith.shrui %number, %c1 : index
  %group = arith.shrui %number, %c5 : index
  %mixed = arith.muli %group, %golden : index
  %shift = arith.shrui %mixed, %c32 : index
  %hash = arith.addi %element, %shift : index
  %found = scf.while (%probe = %hash) : (index) -> index {
    %row = arith.andi %probe, %mask : index
    %key = memref.load %rows[%row, %c0] : !rows
    %is_used = arith.cmpi ne, %key, %unused : i64
    %differs = arith.cmpi ne, %key, %address : i64
    %is_taken = arith.andi %is_used, %differs : i1
    scf.condition(%is_taken) %row : index
  } do {
  ^bb0(%row: index):
    %next = arith.addi %row, %c17 : index
    scf.yield %next : index
  }
  return %found : index
}

func.func @recall(%table: memref<!rows>, %address: i64, %stored: f32) -> f32 {
  %c1 = arith.constant 1 : index
  %c2 = arith.constant 2 : index
  %zero = arith.constant 0.0 : f32
  %rows = memref.load %table[] : memref<!rows>
  %row = func.call @find(%rows, %address) : (!rows, i64) -> index
  %old = memref.load %rows[%row, %c1] : !rows
  %lost = memref.load %rows[%row, %c2] : !rows
  %old_bits = arith.trunci %old : i64 to i32
  %lost_bits = arith.trunci %lost : i64 to i32
  %bits = arith.bitcast %stored : f32 to i32
  %is_current = arith.cmpi eq, %old_bits, %bits : i32
  %residual = arith.bitcast %lost_bits : i32 to f32
  %result = arith.select %is_current, %residual, %zero : f32
  return %result : f32
}

func.func @put(%rows: !rows, %address: i64, %stored: i64, %lost: i64) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c2 = arith.constant 2 : index
  %zero = arith.constant 0 : i64
  %one = arith.constant 1 : i64
  %row = func.call @find(%rows, %address) : (!rows, i64) -> index
  %key = memref.load %rows[%row, %c0] : !rows
  %is_new = arith.cmpi eq, %key, %zero : i64
  %is_inexact = arith.cmpi ne, %lost, %zero : i64
  %is_added = arith.andi %is_new, %is_inexact : i1
  scf.if %is_added {
    %length = memref.dim %rows, %c0 : !rows
    %last = arith.subi %length, %c1 : index
    %used = memref.load %rows[%last, %c0] : !rows
    %more = arith.addi %used, %one : i64
    memref.store %more, %rows[%last, %c0] : !rows
    memref.store %address, %rows[%row, %c0] : !rows
  }
  memref.store %stored, %rows[%row, %c1] : !rows
  memref.store %lost, %rows[%row, %c2] : !rows
  return
}

func.func @remember(%table: memref<!rows>, %address: i64, %stored: f32, %exact: f32) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c2 = arith.constant 2 : index
  %none = arith.constant 0 : i64
  %infinity = arith.constant 0x7F800000 : f32
  %rows = memref.load %table[] : memref<!rows>
  %residual = arith.subf %exact, %stored : f32
  %size = math.absf %residual : f32
  %is_finite = arith.cmpf olt, %size, %infinity : f32
  %stored_bits = arith.bitcast %stored : f32 to i32
  %residual_bits = arith.bitcast %residual : f32 to i32
  %stored_word = arith.extui %stored_bits : i32 to i64
  %residual_word = arith.extui %residual_bits : i32 to i64
  %lost = arith.select %is_finite, %residual_word, %none : i64
  func.call @put(%rows, %address, %stored_word, %lost) : (!rows, i64, i64, i64) -> ()
  %length = memref.dim %rows, %c0 : !rows
  %last = arith.subi %length, %c1 : index
  %count = memref.load %rows[%last, %c0] : !rows
  %used = arith.index_cast %count : i64 to index
  %half = arith.shrui %last, %c1 : index
  %is_full = arith.cmpi ugt, %used, %half : index
  scf.if %is_full {
    %longer = arith.addi %length, %last : index
    %larger = memref.alloc(%longer) : !rows
    linalg.fill ins(%none : i64) outs(%larger : !rows)
    scf.for %row = %c0 to %last step %c1 {
      %a = memref.load %rows[%row, %c0] : !rows
      %b = memref.load %rows[%row, %c1] : !rows
      %c = memref.load %rows[%row, %c2] : !rows
      func.call @put(%larger, %a, %b, %c) : (!rows, i64, i64, i64) -> ()
    }
    memref.dealloc %rows : !rows
    memref.store %larger, %table[] : memref<!rows>
  }
  return
}
