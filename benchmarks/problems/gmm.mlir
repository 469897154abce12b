!vector = memref<?xf64>
!matrix = memref<?x?xf64>

func.func private @log_sum_exp(%v: !vector) -> f64 {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %zero = arith.constant 0.0 : f64
  %lowest = arith.constant 0xFFF0000000000000 : f64
  %n = memref.dim %v, %c0 : !vector
  %shift = scf.for %i = %c0 to %n step %c1 iter_args(%largest = %lowest) -> f64 {
    %element = memref.load %v[%i] : !vector
    %larger = arith.maximumf %largest, %element : f64
    scf.yield %larger : f64
  }
  %sum = scf.for %i = %c0 to %n step %c1 iter_args(%partial = %zero) -> f64 {
    %element = memref.load %v[%i] : !vector
    %shifted = arith.subf %element, %shift : f64
    %term = math.exp %shifted : f64
    %next = arith.addf %partial, %term : f64
    scf.yield %next : f64
  }
  %log = math.log %sum : f64
  %result = arith.addf %shift, %log : f64
  return %result : f64
}

func.func private @row_square_norm(%a: !matrix, %row: index) -> f64 {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %zero = arith.constant 0.0 : f64
  %n = memref.dim %a, %c1 : !matrix
  %sum = scf.for %j = %c0 to %n step %c1 iter_args(%partial = %zero) -> f64 {
    %element = memref.load %a[%row, %j] : !matrix
    %square = arith.mulf %element, %element : f64
    %next = arith.addf %partial, %square : f64
    scf.yield %next : f64
  }
  return %sum : f64
}

// The log posterior of a Gaussian mixture at the points x, less its constant terms, with the
// Wishart prior of m = 0 and gamma = 1. Component c has the weight alpha[c], the mean mu[c] and a
// lower triangular factor Q, whose diagonal is exp(q[c]) and whose rest is l[c], by columns.
func.func @primal(%alpha: !vector, %mu: !matrix, %q: !matrix, %l: !matrix, %x: !matrix) -> f64 {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %zero = arith.constant 0.0 : f64
  %half = arith.constant 0.5 : f64
  %n = memref.dim %x, %c0 : !matrix
  %d = memref.dim %x, %c1 : !matrix
  %k = memref.dim %alpha, %c0 : !vector
  %diagonal = memref.alloc(%k, %d) : !matrix
  %offset = memref.alloc(%k) : !vector
  %scores = memref.alloc(%k) : !vector
  %centred = memref.alloc(%d) : !vector
  %y = memref.alloc(%d) : !vector

  %frobenius = scf.for %c = %c0 to %k step %c1 iter_args(%partial = %zero) -> f64 {
    %weight = memref.load %alpha[%c] : !vector
    %with_logs = scf.for %j = %c0 to %d step %c1 iter_args(%sum = %weight) -> f64 {
      %log = memref.load %q[%c, %j] : !matrix
      %scale = math.exp %log : f64
      memref.store %scale, %diagonal[%c, %j] : !matrix
      %next = arith.addf %sum, %log : f64
      scf.yield %next : f64
    }
    memref.store %with_logs, %offset[%c] : !vector
    %on = func.call @row_square_norm(%diagonal, %c) : (!matrix, index) -> f64
    %below = func.call @row_square_norm(%l, %c) : (!matrix, index) -> f64
    %both = arith.addf %on, %below : f64
    %next = arith.addf %partial, %both : f64
    scf.yield %next : f64
  }

  %likelihood = scf.for %i = %c0 to %n step %c1 iter_args(%partial = %zero) -> f64 {
    scf.for %c = %c0 to %k step %c1 {
      // y = Q * (x[i] - mu[c])
      scf.for %j = %c0 to %d step %c1 {
        %coordinate = memref.load %x[%i, %j] : !matrix
        %mean = memref.load %mu[%c, %j] : !matrix
        %scale = memref.load %diagonal[%c, %j] : !matrix
        %gap = arith.subf %coordinate, %mean : f64
        %scaled = arith.mulf %scale, %gap : f64
        memref.store %gap, %centred[%j] : !vector
        memref.store %scaled, %y[%j] : !vector
      }
      %count = scf.for %column = %c0 to %d step %c1 iter_args(%start = %c0) -> index {
        %gap = memref.load %centred[%column] : !vector
        %first = arith.addi %column, %c1 : index
        %length = arith.subi %d, %first : index
        scf.for %j = %c0 to %length step %c1 {
          %row = arith.addi %first, %j : index
          %at = arith.addi %start, %j : index
          %entry = memref.load %l[%c, %at] : !matrix
          %old = memref.load %y[%row] : !vector
          %term = arith.mulf %entry, %gap : f64
          %new = arith.addf %old, %term : f64
          memref.store %new, %y[%row] : !vector
        }
        %end = arith.addi %start, %length : index
        scf.yield %end : index
      }
      %norm = scf.for %j = %c0 to %d step %c1 iter_args(%sum = %zero) -> f64 {
        %element = memref.load %y[%j] : !vector
        %square = arith.mulf %element, %element : f64
        %next = arith.addf %sum, %square : f64
        scf.yield %next : f64
      }
      %base = memref.load %offset[%c] : !vector
      %penalty = arith.mulf %half, %norm : f64
      %score = arith.subf %base, %penalty : f64
      memref.store %score, %scores[%c] : !vector
    }
    %density = func.call @log_sum_exp(%scores) : (!vector) -> f64
    %next = arith.addf %partial, %density : f64
    scf.yield %next : f64
  }

  memref.dealloc %diagonal : !matrix
  memref.dealloc %offset : !vector
  memref.dealloc %scores : !vector
  memref.dealloc %centred : !vector
  memref.dealloc %y : !vector
  %n_integer = arith.index_cast %n : index to i64
  %n_real = arith.sitofp %n_integer : i64 to f64
  %total_weight = func.call @log_sum_exp(%alpha) : (!vector) -> f64
  %normalizer = arith.mulf %n_real, %total_weight : f64
  %prior = arith.mulf %half, %frobenius : f64
  %normalized = arith.subf %likelihood, %normalizer : f64
  %result = arith.subf %normalized, %prior : f64
  return %result : f64
}

func.func @gradient(%alpha: !vector, %mu: !matrix, %q: !matrix, %l: !matrix, %x: !matrix,
                    %dalpha: !vector, %dmu: !matrix, %dq: !matrix, %dl: !matrix) {
  %one = arith.constant 1.0 : f64
  enzyme.autodiff @primal(%alpha, %dalpha, %mu, %dmu, %q, %dq, %l, %dl, %x, %one) {
    activity = [#enzyme<activity enzyme_dup>, #enzyme<activity enzyme_dup>,
                #enzyme<activity enzyme_dup>, #enzyme<activity enzyme_dup>,
                #enzyme<activity enzyme_const>],
    ret_activity = [#enzyme<activity enzyme_activenoneed>]
  } : (!vector, !vector, !matrix, !matrix, !matrix, !matrix, !matrix, !matrix, !matrix, f64) -> ()
  return
}
