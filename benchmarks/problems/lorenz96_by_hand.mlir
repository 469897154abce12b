// The tangent of examples/lorenz96.mlir at width 8, written by hand in the vector dialect. It has
// the same loops, and every freedom to contract and reassociate the tangent's arithmetic.
!lanes = vector<8xf64>
!state = memref<8xf64>
!shadow = memref<8xvector<8xf64>>

func.func private @rates(%x: !state, %dx: !shadow, %rate: !state, %drate: !shadow) {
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
    %a = memref.load %x[%next] : !state
    %b = memref.load %x[%second] : !state
    %c = memref.load %x[%previous] : !state
    %own = memref.load %x[%i] : !state
    %gap = arith.subf %a, %b fastmath<contract> : f64
    %advection = arith.mulf %gap, %c fastmath<contract> : f64
    %damped = arith.subf %advection, %own fastmath<contract> : f64
    %r = arith.addf %damped, %forcing fastmath<contract> : f64
    memref.store %r, %rate[%i] : !state

    %da = memref.load %dx[%next] : !shadow
    %db = memref.load %dx[%second] : !shadow
    %dc = memref.load %dx[%previous] : !shadow
    %down = memref.load %dx[%i] : !shadow
    %cs = vector.broadcast %c : f64 to !lanes
    %gaps = vector.broadcast %gap : f64 to !lanes
    %dgap = arith.subf %da, %db fastmath<reassoc,contract> : !lanes
    %damping = arith.negf %down fastmath<reassoc,contract> : !lanes
    %partial = vector.fma %gaps, %dc, %damping : !lanes
    %dr = vector.fma %dgap, %cs, %partial : !lanes
    memref.store %dr, %drate[%i] : !shadow
  }
  return
}

func.func private @advance(%x: !state, %dx: !shadow, %h: f64, %rate: !state, %drate: !shadow,
                           %out: !state, %dout: !shadow) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c8 = arith.constant 8 : index
  %hs = vector.broadcast %h : f64 to !lanes
  scf.for %i = %c0 to %c8 step %c1 {
    %a = memref.load %x[%i] : !state
    %r = memref.load %rate[%i] : !state
    %change = arith.mulf %h, %r fastmath<contract> : f64
    %sum = arith.addf %a, %change fastmath<contract> : f64
    memref.store %sum, %out[%i] : !state

    %da = memref.load %dx[%i] : !shadow
    %dr = memref.load %drate[%i] : !shadow
    %dsum = vector.fma %hs, %dr, %da : !lanes
    memref.store %dsum, %dout[%i] : !shadow
  }
  return
}

// Row i of `dx0` and of `dx` holds the eight tangents of state i.
func.func @by_hand(%x0: !state, %dx0: memref<8x8xf64>, %x: !state, %dx: memref<8x8xf64>,
                   %steps: index) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c8 = arith.constant 8 : index
  %two = arith.constant 2.0 : f64
  %six = arith.constant 6.0 : f64
  %h = arith.constant 1.0e-4 : f64
  %half = arith.divf %h, %two : f64
  %sixth = arith.divf %h, %six : f64
  %twos = vector.broadcast %two : f64 to !lanes
  %sixths = vector.broadcast %sixth : f64 to !lanes
  %state = memref.alloca() : !state
  %trial = memref.alloca() : !state
  %k1 = memref.alloca() : !state
  %k2 = memref.alloca() : !state
  %k3 = memref.alloca() : !state
  %k4 = memref.alloca() : !state
  %dstate = memref.alloca() : !shadow
  %dtrial = memref.alloca() : !shadow
  %dk1 = memref.alloca() : !shadow
  %dk2 = memref.alloca() : !shadow
  %dk3 = memref.alloca() : !shadow
  %dk4 = memref.alloca() : !shadow
  memref.copy %x0, %state : !state to !state
  scf.for %i = %c0 to %c8 step %c1 {
    %row = vector.load %dx0[%i, %c0] : memref<8x8xf64>, !lanes
    memref.store %row, %dstate[%i] : !shadow
  }
  scf.for %step = %c0 to %steps step %c1 {
    func.call @rates(%state, %dstate, %k1, %dk1) : (!state, !shadow, !state, !shadow) -> ()
    func.call @advance(%state, %dstate, %half, %k1, %dk1, %trial, %dtrial)
        : (!state, !shadow, f64, !state, !shadow, !state, !shadow) -> ()
    func.call @rates(%trial, %dtrial, %k2, %dk2) : (!state, !shadow, !state, !shadow) -> ()
    func.call @advance(%state, %dstate, %half, %k2, %dk2, %trial, %dtrial)
        : (!state, !shadow, f64, !state, !shadow, !state, !shadow) -> ()
    func.call @rates(%trial, %dtrial, %k3, %dk3) : (!state, !shadow, !state, !shadow) -> ()
    func.call @advance(%state, %dstate, %h, %k3, %dk3, %trial, %dtrial)
        : (!state, !shadow, f64, !state, !shadow, !state, !shadow) -> ()
    func.call @rates(%trial, %dtrial, %k4, %dk4) : (!state, !shadow, !state, !shadow) -> ()
    scf.for %i = %c0 to %c8 step %c1 {
      %r1 = memref.load %k1[%i] : !state
      %r2 = memref.load %k2[%i] : !state
      %r3 = memref.load %k3[%i] : !state
      %r4 = memref.load %k4[%i] : !state
      %old = memref.load %state[%i] : !state
      %middle = arith.addf %r2, %r3 fastmath<contract> : f64
      %doubled = arith.mulf %two, %middle fastmath<contract> : f64
      %ends = arith.addf %r1, %r4 fastmath<contract> : f64
      %slope = arith.addf %ends, %doubled fastmath<contract> : f64
      %change = arith.mulf %sixth, %slope fastmath<contract> : f64
      %new = arith.addf %old, %change fastmath<contract> : f64
      memref.store %new, %state[%i] : !state

      %dr1 = memref.load %dk1[%i] : !shadow
      %dr2 = memref.load %dk2[%i] : !shadow
      %dr3 = memref.load %dk3[%i] : !shadow
      %dr4 = memref.load %dk4[%i] : !shadow
      %dold = memref.load %dstate[%i] : !shadow
      %dmiddle = arith.addf %dr2, %dr3 fastmath<reassoc,contract> : !lanes
      %dends = arith.addf %dr1, %dr4 fastmath<reassoc,contract> : !lanes
      %dslope = vector.fma %twos, %dmiddle, %dends : !lanes
      %dnew = vector.fma %sixths, %dslope, %dold : !lanes
      memref.store %dnew, %dstate[%i] : !shadow
    }
  }
  memref.copy %state, %x : !state to !state
  scf.for %i = %c0 to %c8 step %c1 {
    %row = memref.load %dstate[%i] : !shadow
    vector.store %row, %dx[%i, %c0] : memref<8x8xf64>, !lanes
  }
  return
}
