// One function for each thing that a GPU does in its own way.

// Memory-bound: dx = dy * (3 x^2 + 1).
func.func private @cubic(%x: f64) -> f64 {
  %square = arith.mulf %x, %x : f64
  %cube = arith.mulf %square, %x : f64
  %y = arith.addf %cube, %x : f64
  return %y : f64
}
func.func private @cubic_gradient(%x: f64, %dy: f64) -> f64 {
  %dx = enzyme.autodiff @cubic(%x, %dy) {
    activity = [#enzyme<activity enzyme_active>], ret_activity = [#enzyme<activity enzyme_activenoneed>]
  } : (f64, f64) -> f64
  return %dx : f64
}
func.func @elementwise(%x: tensor<?xf64>, %dy: tensor<?xf64>) -> tensor<?xf64> {
  %dx = enzyme.batch @cubic_gradient(%x, %dy) {batch_shape = array<i64: -9223372036854775808>}
      : (tensor<?xf64>, tensor<?xf64>) -> tensor<?xf64>
  return %dx : tensor<?xf64>
}

// Tapes in scratch memory: of one length that the host knows, and of lengths that must be counted.
func.func private @iterate(%x: f64, %n: index) -> f64 {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %r = scf.for %i = %c0 to %n step %c1 iter_args(%a = %x) -> f64 {
    %s = math.sin %a : f64
    %next = arith.addf %s, %x : f64
    scf.yield %next : f64
  }
  return %r : f64
}
func.func private @iterate_gradient(%x: f64, %n: index) -> f64 {
  %one = arith.constant 1.0 : f64
  %dx = enzyme.autodiff @iterate(%x, %n, %one) {
    activity = [#enzyme<activity enzyme_active>, #enzyme<activity enzyme_const>],
    ret_activity = [#enzyme<activity enzyme_activenoneed>]
  } : (f64, index, f64) -> f64
  return %dx : f64
}
func.func @tapes(%x: tensor<?xf64>, %n: index) -> tensor<?xf64> {
  %dx = enzyme.batch @iterate_gradient(%x, %n) {batch_shape = array<i64: -9223372036854775808>}
      : (tensor<?xf64>, index) -> tensor<?xf64>
  return %dx : tensor<?xf64>
}
func.func @ragged_tapes(%x: tensor<?xf64>, %n: tensor<?xindex>) -> tensor<?xf64> {
  %dx = enzyme.batch @iterate_gradient(%x, %n) {batch_shape = array<i64: -9223372036854775808>}
      : (tensor<?xf64>, tensor<?xindex>) -> tensor<?xf64>
  return %dx : tensor<?xf64>
}

// The adjoint of a parallel loop, whose iterations each have a tape.
func.func private @iterate_all(%x: memref<?xf64>, %n: memref<?xindex>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %count = memref.dim %x, %c0 : memref<?xf64>
  scf.parallel (%i) = (%c0) to (%count) step (%c1) {
    %a = memref.load %x[%i] : memref<?xf64>
    %steps = memref.load %n[%i] : memref<?xindex>
    %b = func.call @iterate(%a, %steps) : (f64, index) -> f64
    memref.store %b, %x[%i] : memref<?xf64>
  }
  return
}
func.func @parallel_tapes(%x: memref<?xf64>, %dx: memref<?xf64>, %n: memref<?xindex>) {
  enzyme.autodiff @iterate_all(%x, %dx, %n) {
    activity = [#enzyme<activity enzyme_dup>, #enzyme<activity enzyme_const>], ret_activity = []
  } : (memref<?xf64>, memref<?xf64>, memref<?xindex>) -> ()
  return
}

// Rows that are too long for registers, which warps move to scratch memory and back.
func.func private @running_sum(%x: memref<?xf64>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %zero = arith.constant 0.0 : f64
  %n = memref.dim %x, %c0 : memref<?xf64>
  %total = scf.for %i = %c0 to %n step %c1 iter_args(%sum = %zero) -> f64 {
    %a = memref.load %x[%i] : memref<?xf64>
    %next = arith.addf %sum, %a : f64
    memref.store %next, %x[%i] : memref<?xf64>
    scf.yield %next : f64
  }
  return
}
func.func @long_rows(%x: memref<?x?xf64>) {
  enzyme.batch @running_sum(%x) {batch_shape = array<i64: -9223372036854775808>}
      : (memref<?x?xf64>) -> ()
  return
}

// A gradient that all threads share.
func.func private @look_up(%table: memref<?xf64>, %k: index) -> f64 {
  %a = memref.load %table[%k] : memref<?xf64>
  %y = math.exp %a : f64
  return %y : f64
}
func.func private @look_up_gradient(%table: memref<?xf64>, %d: memref<?xf64>, %k: index, %dy: f64) {
  enzyme.autodiff @look_up(%table, %d, %k, %dy) {
    activity = [#enzyme<activity enzyme_dup>, #enzyme<activity enzyme_const>],
    ret_activity = [#enzyme<activity enzyme_activenoneed>]
  } : (memref<?xf64>, memref<?xf64>, index, f64) -> ()
  return
}
func.func @shared_gradient(%table: memref<?xf64>, %d: memref<?xf64>,
                           %k: tensor<?xindex>, %dy: tensor<?xf64>) {
  enzyme.batch @look_up_gradient(%table, %d, %k, %dy) {batch_shape = array<i64: -9223372036854775808>}
      : (memref<?xf64>, memref<?xf64>, tensor<?xindex>, tensor<?xf64>) -> ()
  return
}

// Linalg, with reductions that threads share.
func.func private @layer(%x: tensor<300x50xf64>, %w: tensor<50x7xf64>) -> tensor<300x7xf64> {
  %zero = arith.constant dense<0.0> : tensor<300x7xf64>
  %p = linalg.matmul ins(%x, %w : tensor<300x50xf64>, tensor<50x7xf64>)
      outs(%zero : tensor<300x7xf64>) -> tensor<300x7xf64>
  %y = math.tanh %p : tensor<300x7xf64>
  return %y : tensor<300x7xf64>
}
func.func @linalg(%x: tensor<300x50xf64>, %w: tensor<50x7xf64>, %dy: tensor<300x7xf64>)
    -> (tensor<300x50xf64>, tensor<50x7xf64>) {
  %d:2 = enzyme.autodiff @layer(%x, %w, %dy) {
    activity = [#enzyme<activity enzyme_active>, #enzyme<activity enzyme_active>],
    ret_activity = [#enzyme<activity enzyme_activenoneed>]
  } : (tensor<300x50xf64>, tensor<50x7xf64>, tensor<300x7xf64>) -> (tensor<300x50xf64>, tensor<50x7xf64>)
  return %d#0, %d#1 : tensor<300x50xf64>, tensor<50x7xf64>
}

// Shared memory and barriers: y[i] = sin(x[i]) * sin(the mirror image of x[i] in its block).
func.func private @mirror(%x: memref<?xf64>, %y: memref<?xf64>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c63 = arith.constant 63 : index
  %c64 = arith.constant 64 : index
  %n = memref.dim %x, %c0 : memref<?xf64>
  %blocks = arith.divui %n, %c64 : index
  gpu.launch blocks(%bx, %by, %bz) in (%gx = %blocks, %gy = %c1, %gz = %c1)
             threads(%tx, %ty, %tz) in (%sx = %c64, %sy = %c1, %sz = %c1)
             workgroup(%tile : memref<64xf64, #gpu.address_space<workgroup>>) {
    %i = gpu.global_id x
    %a = memref.load %x[%i] : memref<?xf64>
    %own = math.sin %a : f64
    memref.store %own, %tile[%tx] : memref<64xf64, #gpu.address_space<workgroup>>
    gpu.barrier
    %j = arith.subi %c63, %tx : index
    %other = memref.load %tile[%j] : memref<64xf64, #gpu.address_space<workgroup>>
    %p = arith.mulf %own, %other : f64
    memref.store %p, %y[%i] : memref<?xf64>
    gpu.terminator
  }
  return
}
func.func @barriers(%x: memref<?xf64>, %dx: memref<?xf64>, %y: memref<?xf64>, %dy: memref<?xf64>) {
  enzyme.autodiff @mirror(%x, %dx, %y, %dy) {
    activity = [#enzyme<activity enzyme_dup>, #enzyme<activity enzyme_dup>], ret_activity = []
  } : (memref<?xf64>, memref<?xf64>, memref<?xf64>, memref<?xf64>) -> ()
  return
}

// Arithmetic that must be exact to the bit, and for which a GPU has cheaper instructions.
func.func private @basic(%x: f32, %y: f32) -> (f32, f32, f32, f32, f32) {
  %size = math.absf %x : f32
  %root = math.sqrt %size : f32
  %inverse_root = math.rsqrt %size : f32
  %quotient = arith.divf %x, %y : f32
  %rest = arith.remf %x, %y : f32
  %product = arith.mulf %quotient, %y : f32
  %residual = arith.subf %product, %x : f32
  return %root, %inverse_root, %quotient, %rest, %residual : f32, f32, f32, f32, f32
}
!singles = tensor<?xf32>
func.func @rounding(%x: !singles, %y: !singles)
    -> (!singles, !singles, !singles, !singles, !singles) {
  %r:5 = enzyme.batch @basic(%x, %y) {batch_shape = array<i64: -9223372036854775808>}
      : (!singles, !singles) -> (!singles, !singles, !singles, !singles, !singles)
  return %r#0, %r#1, %r#2, %r#3, %r#4 : !singles, !singles, !singles, !singles, !singles
}
func.func @subnormal_sums(%terms: memref<?xf32>, %keys: memref<?xindex>, %sums: memref<?xf32>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %count = memref.dim %terms, %c0 : memref<?xf32>
  scf.parallel (%i) = (%c0) to (%count) step (%c1) {
    %term = memref.load %terms[%i] : memref<?xf32>
    %k = memref.load %keys[%i] : memref<?xindex>
    %old = memref.atomic_rmw addf %term, %sums[%k] : (f32, memref<?xf32>) -> f32
  }
  return
}
