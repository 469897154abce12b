// Programs that take different ways through the CPU back end.

// Threads and linalg.
func.func @rows(%a: tensor<?x?xf64>, %x: tensor<?xf64>, %y: tensor<?xf64>) -> tensor<?xf64> {
  %r = linalg.matvec ins(%a, %x : tensor<?x?xf64>, tensor<?xf64>)
                     outs(%y : tensor<?xf64>) -> tensor<?xf64>
  return %r : tensor<?xf64>
}

// Lanes in wide vectors, and our math functions.
func.func private @exp(%x: tensor<8xf64>) -> tensor<8xf64> {
  %y = math.exp %x : tensor<8xf64>
  return %y : tensor<8xf64>
}
func.func @tangents(%x: tensor<8xf64>, %dx: tensor<6x8xf64>) -> tensor<6x8xf64> {
  %dy = enzyme.fwddiff @exp(%x, %dx) {
    activity = [#enzyme<activity enzyme_dup>], ret_activity = [#enzyme<activity enzyme_dupnoneed>],
    width = 6
  } : (tensor<8xf64>, tensor<6x8xf64>) -> tensor<6x8xf64>
  return %dy : tensor<6x8xf64>
}

// Recursion and stacks.
func.func private @product(%x: memref<?xf64>, %n: index) -> f64 {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %is_empty = arith.cmpi eq, %n, %c0 : index
  %r = scf.if %is_empty -> f64 {
    %one = arith.constant 1.0 : f64
    scf.yield %one : f64
  } else {
    %last = arith.subi %n, %c1 : index
    %factor = memref.load %x[%last] : memref<?xf64>
    %rest = func.call @product(%x, %last) : (memref<?xf64>, index) -> f64
    %all = arith.mulf %rest, %factor : f64
    scf.yield %all : f64
  }
  return %r : f64
}
func.func @gradient(%x: memref<?xf64>, %dx: memref<?xf64>, %n: index, %seed: f64) {
  enzyme.autodiff @product(%x, %dx, %n, %seed) {
    activity = [#enzyme<activity enzyme_dup>, #enzyme<activity enzyme_const>],
    ret_activity = [#enzyme<activity enzyme_activenoneed>]
  } : (memref<?xf64>, memref<?xf64>, index, f64) -> ()
  return
}

// Pointers, a division and halves.
llvm.func @pick(%p: !llvm.ptr, %a: i64, %b: i64) -> f16 {
  %row = llvm.sdiv %a, %b : i64
  %at = llvm.getelementptr %p[%row] : (!llvm.ptr, i64) -> !llvm.ptr, f16
  %x = llvm.load %at : !llvm.ptr -> f16
  %y = llvm.fadd %x, %x : f16
  llvm.return %y : f16
}
