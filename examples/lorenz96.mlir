// The Lorenz-96 system with 8 states, integrated by the classical Runge-Kutta method, and the
// sensitivity of its final state to its initial one. `contract` lets a multiply and an add fuse, as
// GCC does by default.

// rate[i] = (x[i+1] - x[i-2]) * x[i-1] - x[i] + 8, with indices that wrap around.
func.func private @rates(%x: memref<8xf64>, %rate: memref<8xf64>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c6 = arith.constant 6 : index
  %c7 = arith.constant 7 : index
  %c8 = arith.constant 8 : index
  %forcing = arith.constant 8.0 : f64
  scf.for %i = %c0 to %c8 step %c1 {
    %i1 = arith.addi %i, %c1 : index
    %i6 = arith.addi %i, %c6 : index
    %i7 = arith.addi %i, %c7 : index
    %next = arith.remui %i1, %c8 : index
    %second = arith.remui %i6, %c8 : index
    %previous = arith.remui %i7, %c8 : index
    %a = memref.load %x[%next] : memref<8xf64>
    %b = memref.load %x[%second] : memref<8xf64>
    %c = memref.load %x[%previous] : memref<8xf64>
    %own = memref.load %x[%i] : memref<8xf64>
    %gap = arith.subf %a, %b fastmath<contract> : f64
    %advection = arith.mulf %gap, %c fastmath<contract> : f64
    %damped = arith.subf %advection, %own fastmath<contract> : f64
    %r = arith.addf %damped, %forcing fastmath<contract> : f64
    memref.store %r, %rate[%i] : memref<8xf64>
  }
  return
}

// out = x + h * rate. `out` may be `x`.
func.func private @advance(%x: memref<8xf64>, %h: f64, %rate: memref<8xf64>, %out: memref<8xf64>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c8 = arith.constant 8 : index
  scf.for %i = %c0 to %c8 step %c1 {
    %a = memref.load %x[%i] : memref<8xf64>
    %r = memref.load %rate[%i] : memref<8xf64>
    %change = arith.mulf %h, %r fastmath<contract> : f64
    %sum = arith.addf %a, %change fastmath<contract> : f64
    memref.store %sum, %out[%i] : memref<8xf64>
  }
  return
}

// Write to `x` the state after `steps` steps of 0.0001 from `x0`.
func.func @lorenz96(%x0: memref<8xf64>, %x: memref<8xf64>, %steps: index) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c8 = arith.constant 8 : index
  %two = arith.constant 2.0 : f64
  %six = arith.constant 6.0 : f64
  %h = arith.constant 1.0e-4 : f64
  %half = arith.divf %h, %two : f64
  %sixth = arith.divf %h, %six : f64
  %state = memref.alloca() : memref<8xf64>
  %trial = memref.alloca() : memref<8xf64>
  %k1 = memref.alloca() : memref<8xf64>
  %k2 = memref.alloca() : memref<8xf64>
  %k3 = memref.alloca() : memref<8xf64>
  %k4 = memref.alloca() : memref<8xf64>
  memref.copy %x0, %state : memref<8xf64> to memref<8xf64>
  scf.for %step = %c0 to %steps step %c1 {
    func.call @rates(%state, %k1) : (memref<8xf64>, memref<8xf64>) -> ()
    func.call @advance(%state, %half, %k1, %trial) : (memref<8xf64>, f64, memref<8xf64>, memref<8xf64>) -> ()
    func.call @rates(%trial, %k2) : (memref<8xf64>, memref<8xf64>) -> ()
    func.call @advance(%state, %half, %k2, %trial) : (memref<8xf64>, f64, memref<8xf64>, memref<8xf64>) -> ()
    func.call @rates(%trial, %k3) : (memref<8xf64>, memref<8xf64>) -> ()
    func.call @advance(%state, %h, %k3, %trial) : (memref<8xf64>, f64, memref<8xf64>, memref<8xf64>) -> ()
    func.call @rates(%trial, %k4) : (memref<8xf64>, memref<8xf64>) -> ()
    // state += h / 6 * (k1 + 2 * (k2 + k3) + k4)
    scf.for %i = %c0 to %c8 step %c1 {
      %r1 = memref.load %k1[%i] : memref<8xf64>
      %r2 = memref.load %k2[%i] : memref<8xf64>
      %r3 = memref.load %k3[%i] : memref<8xf64>
      %r4 = memref.load %k4[%i] : memref<8xf64>
      %old = memref.load %state[%i] : memref<8xf64>
      %middle = arith.addf %r2, %r3 fastmath<contract> : f64
      %doubled = arith.mulf %two, %middle fastmath<contract> : f64
      %ends = arith.addf %r1, %r4 fastmath<contract> : f64
      %slope = arith.addf %ends, %doubled fastmath<contract> : f64
      %change = arith.mulf %sixth, %slope fastmath<contract> : f64
      %new = arith.addf %old, %change fastmath<contract> : f64
      memref.store %new, %state[%i] : memref<8xf64>
    }
  }
  memref.copy %state, %x : memref<8xf64> to memref<8xf64>
  return
}

// One column of the sensitivity matrix: dx = J * dx0.
func.func @forward1(%x0: memref<8xf64>, %dx0: memref<8xf64>,
                    %x: memref<8xf64>, %dx: memref<8xf64>, %steps: index) {
  enzyme.fwddiff @lorenz96(%x0, %dx0, %x, %dx, %steps) {
    activity = [#enzyme<activity enzyme_dup>, #enzyme<activity enzyme_dup>, #enzyme<activity enzyme_const>],
    ret_activity = []
  } : (memref<8xf64>, memref<8xf64>, memref<8xf64>, memref<8xf64>, index) -> ()
  return
}

// All eight columns in one pass. Lane k of a shadow is its row k.
func.func @forward8(%x0: memref<8xf64>, %dx0: memref<8x8xf64>,
                    %x: memref<8xf64>, %dx: memref<8x8xf64>, %steps: index) {
  enzyme.fwddiff @lorenz96(%x0, %dx0, %x, %dx, %steps) {
    activity = [#enzyme<activity enzyme_dup>, #enzyme<activity enzyme_dup>, #enzyme<activity enzyme_const>],
    ret_activity = [], width = 8
  } : (memref<8xf64>, memref<8x8xf64>, memref<8xf64>, memref<8x8xf64>, index) -> ()
  return
}

// One row of the matrix: dx0 += dx * J, and dx is cleared.
func.func @reverse1(%x0: memref<8xf64>, %dx0: memref<8xf64>,
                    %x: memref<8xf64>, %dx: memref<8xf64>, %steps: index) {
  enzyme.autodiff @lorenz96(%x0, %dx0, %x, %dx, %steps) {
    activity = [#enzyme<activity enzyme_dup>, #enzyme<activity enzyme_dup>, #enzyme<activity enzyme_const>],
    ret_activity = []
  } : (memref<8xf64>, memref<8xf64>, memref<8xf64>, memref<8xf64>, index) -> ()
  return
}

// All eight rows in one pass, with one tape.
func.func @reverse8(%x0: memref<8xf64>, %dx0: memref<8x8xf64>,
                    %x: memref<8xf64>, %dx: memref<8x8xf64>, %steps: index) {
  enzyme.autodiff @lorenz96(%x0, %dx0, %x, %dx, %steps) {
    activity = [#enzyme<activity enzyme_dup>, #enzyme<activity enzyme_dup>, #enzyme<activity enzyme_const>],
    ret_activity = [], width = 8
  } : (memref<8xf64>, memref<8x8xf64>, memref<8xf64>, memref<8x8xf64>, index) -> ()
  return
}
